//! Puts a prompt into a model's chat template, as transformers would.

use anyhow::{Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Value;
use minijinja::{Environment, Error, ErrorKind};

use crate::model::Language;

/// A template is a program from elsewhere. Real ones take a few hundred steps.
const MAX_STEPS: u64 = 1_000_000;

/// The text that asks for the answer to `prompt`.
pub fn render(
    template: &str,
    language: &Language,
    system: Option<&str>,
    prompt: &str,
) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment
        .add_test("iterable", |it: &Value| !it.is_none() && minijinja::tests::is_iterable(it));
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
            .map_err(|it| Error::new(ErrorKind::InvalidOperation, it.to_string()))
    });
    let turns = system.map(|it| ("system", it)).into_iter().chain([("user", prompt)]);
    let messages =
        turns.map(|(role, content)| Value::from_pairs([("role", role), ("content", content)]));
    let own = [
        ("messages", Value::from_iter(messages)),
        ("add_generation_prompt", true.into()),
        ("tools", ().into()),
        ("documents", ().into()),
    ];
    let special =
        language.special_tokens.iter().map(|(name, it)| (name.as_str(), it.as_str().into()));
    // This block of transformers' own only marks the answers for training.
    let plain = template
        .replace("endgeneration", "endwith")
        .replace("% generation ", "% with ")
        .replace("%- generation ", "%- with ");
    let text = environment.render_str(&plain, Value::from_pairs(special.chain(own)));
    text.map_err(|it| anyhow!("its chat template fails: {it}; --raw skips it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_are_read_as_python_reads_them() {
        let special_tokens = [("bos_token".into(), "<s>".into())].into();
        let language = Language { special_tokens, ..Language::default() };
        let template = "{{ bos_token }}\n{% for m in messages %}\n  {% generation %}[{{ m.role.upper() }}] {{ m['content'].strip() }}\n\
            {% endgeneration %}\n{% endfor %}\n{% if tools is not none or tools is iterable %}tools{% endif %}{% if add_generation_prompt %}>{% endif %}";
        let text = render(template, &language, Some("Be brief."), " a <b> {{ c }} ").unwrap();
        assert_eq!(text, "<s>\n[SYSTEM] Be brief.\n[USER] a <b> {{ c }}\n>");
        for (template, cause) in [
            ("{{ raise_exception('no system turns') }}", "no system turns"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                "fuel",
            ),
        ] {
            let error = render(template, &language, None, "").unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
