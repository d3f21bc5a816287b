//! A recursive-descent parser. This file holds the moves over tokens that all its rules use.

mod expressions;
mod graphs;
mod items;

use std::sync::Arc;

use anyhow::{Error, Result};

use super::lexer::{Token, tokens};
use super::limits::MAX_NESTING;
use super::place::{File, Place, Warnings};
use super::syntax::{Field, Name, Syntax};
use crate::formats::wording::suggestion;
use crate::runtime::tensor::DType;

const RESERVED: &[&str] = &["_", "Tensor", "true", "false", "null", "complex64", "complex128"];

pub fn parse(file: &Arc<File>, warnings: &mut Warnings) -> Result<Syntax> {
    let mut parser = Parser { tokens: tokens(file)?, position: 0, nesting: 0, warnings };
    let mut syntax = Syntax::default();
    while *parser.peek(0) != Token::End {
        parser.item(&mut syntax)?;
    }
    Ok(syntax)
}

struct Parser<'a> {
    tokens: Vec<(Token, Place)>,
    position: usize,
    nesting: usize,
    warnings: &'a mut Warnings,
}

impl Parser<'_> {
    fn peek(&self, ahead: usize) -> &Token {
        self.tokens.get(self.position + ahead).map_or(&Token::End, |(token, _)| token)
    }

    fn place(&self) -> Place {
        self.tokens[self.position].1.clone()
    }

    fn sees(&self, spelling: &str) -> bool {
        self.peek(0).spelling() == spelling
    }

    /// Whether `word:` comes next.
    fn sees_label(&self) -> bool {
        matches!(self.peek(0), Token::Word(_)) && self.peek(1).spelling() == ":"
    }

    fn eat(&mut self, spelling: &str) -> bool {
        let found = self.sees(spelling);
        self.position += usize::from(found);
        found
    }

    fn expected(&self, what: &str) -> Error {
        self.place().error(format_args!("expected {what}, found {}", self.peek(0)))
    }

    fn expect(&mut self, spelling: &str) -> Result<()> {
        self.one_of(&[spelling]).map(drop)
    }

    fn one_of<'s>(&mut self, choices: &[&'s str]) -> Result<&'s str> {
        if let Some(choice) = choices.iter().find(|choice| self.eat(choice)) {
            return Ok(choice);
        }
        let found = self.peek(0);
        let hint = suggestion(found.spelling(), choices.iter().filter(|choice| choice.len() > 2));
        let listed = choices.join("`, `");
        let lead = if choices.len() > 1 { "one of " } else { "" };
        Err(self.place().error(format_args!("expected {lead}`{listed}`, found {found}{hint}")))
    }

    /// Any word: the keys of fields may be reserved ones.
    fn word(&mut self) -> Result<Name> {
        let Token::Word(text) = self.peek(0) else { return Err(self.expected("a name")) };
        let name = Name { text: text.clone(), place: self.place() };
        self.position += 1;
        Ok(name)
    }

    fn name(&mut self) -> Result<Name> {
        let name = self.word()?;
        if RESERVED.contains(&&*name.text) || DType::from_name(&name.text).is_some() {
            return Err(name.place.error(format_args!("`{}` is a reserved word", name.text)));
        }
        Ok(name)
    }

    fn string(&mut self) -> Result<String> {
        let Token::String(text) = self.peek(0).clone() else {
            return Err(self.expected("a string"));
        };
        self.position += 1;
        Ok(text)
    }

    /// `rule`, if `lead` comes next.
    fn after<T>(
        &mut self,
        lead: &str,
        rule: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.eat(lead).then(|| rule(self)).transpose()
    }

    /// Every recursive rule passes through here.
    fn nested<T>(&mut self, rule: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.nesting == MAX_NESTING {
            return Err(self.place().error(format_args!("this is nested over {MAX_NESTING} deep")));
        }
        self.nesting += 1;
        let parsed = rule(self);
        self.nesting -= 1;
        parsed
    }

    /// `{ rule rule ... }`
    fn braced<T>(&mut self, mut rule: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let opening = self.place();
        self.expect("{")?;
        let mut parsed = Vec::new();
        while !self.eat("}") {
            if *self.peek(0) == Token::End {
                return Err(opening.error("this `{` is never closed"));
            }
            parsed.push(rule(self)?);
        }
        Ok(parsed)
    }

    /// `open rule, rule, ... close`, where a last comma is allowed.
    fn separated<T>(
        &mut self,
        [open, close]: [&str; 2],
        mut rule: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut parsed = Vec::new();
        while !self.eat(close) {
            parsed.push(rule(self)?);
            if self.one_of(&[",", close])? == close {
                break;
            }
        }
        Ok(parsed)
    }

    /// `key: value`
    fn pair(&mut self) -> Result<Field> {
        let name = self.word()?;
        self.expect(":")?;
        Ok(Field { name, value: self.expression()? })
    }

    /// `key: value;`
    fn field(&mut self) -> Result<Field> {
        let field = self.pair()?;
        self.expect(";")?;
        Ok(field)
    }

    fn fields(&mut self) -> Result<Vec<Field>> {
        self.braced(Self::field)
    }
}
