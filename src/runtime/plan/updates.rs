//! Gets the new values of stored tensors into the store: written there directly once nothing needs
//! the old value, which is how an optimizer step runs in place, or else copied at the end.

use std::collections::{HashMap, HashSet};

use super::{Buffer, BufferId, Operand, Plan, Step};
use crate::runtime::program::Primitive;
use crate::runtime::tensor::Layout;

pub fn write_back(plan: &mut Plan, updates: Vec<(String, Operand)>) {
    let (mut writer, mut last_reader) = (HashMap::new(), HashMap::new());
    for (index, step) in plan.steps.iter().enumerate() {
        writer.extend(step.outputs.iter().map(|output| (output.buffer, index)));
        last_reader.extend(step.inputs.iter().map(|input| (input.buffer, index)));
    }
    let mut stored = HashMap::new();
    for (index, buffer) in plan.buffers.iter().enumerate() {
        if let Buffer::Stored(name) = buffer {
            stored.insert(name.clone(), BufferId(index));
        }
    }
    let returned: HashSet<BufferId> = plan.outputs.iter().map(|output| output.buffer).collect();

    for (name, new) in updates {
        let whole = Layout::row_major(&new.layout.shape);
        let old = stored.get(&name).copied();
        let in_place = writer.get(&new.buffer).is_some_and(|&index| {
            let step = &plan.steps[index];
            let mut reads = step.inputs.iter().filter(|input| Some(input.buffer) == old);
            let may_overwrite = match step.primitive {
                Primitive::Map(_) => true,
                Primitive::Scatter(_) => step.inputs[1..].iter().all(|it| Some(it.buffer) != old),
                _ => false,
            };
            step.outputs.contains(&new)
                && old.and_then(|old| last_reader.get(&old)).is_none_or(|&last| last <= index)
                && reads.all(|input| may_overwrite && input.layout == whole)
        });
        if in_place && plan.is_in_arena(new.buffer) && !returned.contains(&new.buffer) {
            plan.buffers[new.buffer.0] = Buffer::Stored(name);
            let step = &mut plan.steps[writer[&new.buffer]];
            if matches!(step.primitive, Primitive::Scatter(_)) && Some(step.inputs[0].buffer) == old
            {
                step.inputs[0] = new;
            }
        } else {
            let target = plan.add_buffer(Buffer::Stored(name.clone()), new.dtype, whole);
            plan.steps.push(Step::copy(new, target, name.into()));
        }
    }
}
