//! 8-bit float weights whose scales are tensors of their own, as other tools store them.

use anyhow::{Result, ensure};

use crate::model::{Code, Encoded, Encoding, Entries, Entry, ScaleTensor, Scaling, Scheme, Stored};
use crate::runtime::tensor::{DType, element_count};

/// The end of a weight's name, and of its scales'. All multiply, `_scale_inv` too.
const ENDINGS: [[&str; 2]; 4] =
    [["", "_scale"], ["", "_scale_inv"], ["weight", "scale_weight"], ["weight", "scale"]];
const FLOAT8: [Code; 4] =
    [Code::Plain(DType::F8E4M3), Code::Plain(DType::F8E5M2), Code::E4M3Fnuz, Code::E5M2Fnuz];

fn with_ending(name: &str, [old, new]: [&str; 2]) -> Option<String> {
    Some(format!("{}{new}", name.strip_suffix(old)?))
}

/// What to call the scales of the entry `name`.
pub fn name_for(name: &str, entry: &Entry) -> String {
    let own = entry.scale_tensor.as_ref().and_then(|it| with_ending(name, it.endings));
    own.unwrap_or_else(|| format!("{name}_scale"))
}

pub fn convention(name: &str, scales_name: &str, scales: &Entry) -> Option<ScaleTensor> {
    let endings = ENDINGS
        .into_iter()
        .find(|&it| with_ending(name, it).is_some_and(|it| it == scales_name))?;
    Some(ScaleTensor { endings, shape: scales.shape.clone() })
}

/// Whether [`weights_alone`] would put this entry together again from its parts.
pub fn is_conventional(entry: &Entry) -> bool {
    entry.scale_tensor.as_ref().zip(entry.encoding.scaling.as_ref()).is_some_and(
        |(own, scaling)| {
            FLOAT8.contains(&entry.encoding.code)
                && !scaling.has_zero_points
                && scheme(&entry.shape, &own.shape).as_ref() == Some(&scaling.scheme)
        },
    )
}

/// One entry from its codes, its scales and its zero points.
pub fn joined(encoding: Encoding, shape: &[usize], parts: [Option<Entry>; 3]) -> Result<Entry> {
    let found = parts.each_ref().map(|part| part.as_ref().map_or(0, Entry::codes_bytes));
    let entry = Entry::new(encoding, shape, move || {
        let read = |at: usize| parts[at].as_ref().map_or(Ok(Encoded::default()), Entry::encoded);
        Ok(Encoded { codes: read(0)?.codes, scales: read(1)?.codes, zero_points: read(2)?.codes })
    })?;
    ensure!(found == entry.encoding.sizes_bytes(shape), "the parts of {entry:?} do not fit it");
    Ok(entry)
}

/// A model of another tool's tensors, with each 8-bit float weight joined to its scales.
pub fn weights_alone(mut entries: Entries) -> Stored {
    let narrow =
        entries.iter().filter(|(_, it)| FLOAT8.contains(&it.encoding.code) && it.count() > 0);
    let (names, mut warnings) = (Vec::from_iter(narrow.map(|(name, _)| name.clone())), Vec::new());
    for name in names {
        let mut candidates = ENDINGS.into_iter().filter_map(|it| with_ending(&name, it));
        let Some((own, codes)) =
            candidates.find(|it| entries.contains_key(it)).zip(entries.get(&name))
        else {
            continue;
        };
        let scales = &entries[&own];
        let entry = scheme(&codes.shape, &scales.shape)
            .filter(|_| scales.dtype.is_float() && scales.encoding.scaling.is_none())
            .and_then(|scheme| {
                let scaling =
                    Some(Scaling { scheme, scale: scales.encoding.code, has_zero_points: false });
                let encoding = Encoding { code: codes.encoding.code, scaling };
                joined(encoding, &codes.shape, [Some(codes.clone()), Some(scales.clone()), None])
                    .ok()
            });
        let Some(mut entry) = entry else {
            warnings.push(format!("{own:?} does not fit {name:?}, which is left unscaled"));
            continue;
        };
        entry.scale_tensor = convention(&name, &own, scales);
        entries.remove(&own);
        entries.insert(name, entry);
    }
    Stored { entries, warnings, ..Stored::default() }
}

/// The one by which scales of shape `grid` cover a tensor of `shape`.
fn scheme(shape: &[usize], grid: &[usize]) -> Option<Scheme> {
    let count = element_count(grid).ok()?;
    if count == 1 {
        return Some(Scheme::Tensor);
    }
    if grid.first() == Some(&count) && shape.first() == Some(&count) {
        return Some(Scheme::Channel { axis: 0 });
    }
    if grid.len() < shape.len() && shape.starts_with(grid) {
        return Some(Scheme::Tiles(
            (0..shape.len()).map(|axis| if axis < grid.len() { 1 } else { shape[axis] }).collect(),
        ));
    }
    // Tiles are nearly always 128 wide, and the last may be partial.
    let size = |(&size, &count): (&usize, &usize)| {
        let even = size.checked_div(count).filter(|it| it * count == size);
        let partial =
            || [128, 64, 32, 16, 256, 512].into_iter().find(|&it| size.div_ceil(it) == count);
        even.filter(|it| count == 1 || it.is_power_of_two()).or_else(partial).or(even)
    };
    let tile: Vec<usize> = shape.iter().zip(grid).map(size).collect::<Option<_>>()?;
    (shape.len() == grid.len()).then_some(Scheme::Tiles(tile))
}
