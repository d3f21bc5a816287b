//! Fuses connected elementwise instructions, so that what they pass along never reaches memory.
//!
//! Instructions gather in *groups*. A group stays open until something that is not elementwise
//! reads from it. Nothing outside depends on an open group, so any two can merge.

use std::collections::{BTreeMap, BTreeSet};

use crate::runtime::program::{
    Argument, Expression, Function, Instruction, Op, Primitive, Program, Term, Value, Values,
};

/// Bounds the registers that a kernel needs, and the time that merging takes.
const MAX_GROUP: usize = 48;

pub fn fuse(program: &mut Program) {
    let mut fuser = Fuser {
        program,
        producers: program.producers(),
        uses: program.use_counts(),
        open: BTreeMap::new(),
        group_of: vec![None; program.types.len()],
        fused: Vec::new(),
        order: Vec::new(),
    };
    (0..program.instructions.len()).for_each(|index| fuser.visit(index));
    // Updates close last, after everything that reads the old values.
    while let Some(&group) = fuser.open.keys().next() {
        fuser.close(group);
    }
    let Fuser { fused, order, .. } = fuser;
    program.instructions.extend(fused);
    program.rearrange(&order);
    program.tidy();
}

struct Fuser<'a> {
    program: &'a Program,
    producers: Vec<usize>,
    uses: Vec<usize>,
    /// The members of each open group, under the last of them.
    open: BTreeMap<usize, Vec<usize>>,
    /// By [`Value::index`].
    group_of: Vec<Option<usize>>,
    /// One for each closed group. Their places follow those of the program's own.
    fused: Vec<Instruction>,
    order: Vec<usize>,
}

impl Fuser<'_> {
    fn visit(&mut self, index: usize) {
        let instruction = &self.program.instructions[index];
        let read = instruction.inputs.iter().filter_map(|input| self.group_of[input.index()]);
        let read: BTreeSet<usize> = read.collect();
        if instruction.function().is_none() {
            read.into_iter().for_each(|group| self.close(group));
            self.order.push(index);
            return;
        }
        let mut members = vec![index];
        for group in read {
            if members.len() + self.open[&group].len() > MAX_GROUP
                || self.is_narrow(group) != self.is_narrow(index)
            {
                self.close(group);
            } else {
                members.extend(self.open.remove(&group).into_iter().flatten());
            }
        }
        members.sort_unstable();
        for &member in &members {
            self.group_of[self.program.instructions[member].outputs[0].index()] = Some(index);
        }
        self.open.insert(index, members);
    }

    /// Whether f32 can do an instruction's arithmetic. One that needs more would slow its group.
    fn is_narrow(&self, index: usize) -> bool {
        let Instruction { op, inputs, .. } = &self.program.instructions[index];
        inputs.iter().all(|&it| self.program.type_of(it).dtype.fits_f32())
            && matches!(op, Op::Compute(Primitive::Map(it)) if it.terms.iter().all(Term::is_narrow))
    }

    fn close(&mut self, group: usize) {
        let members = self.open.remove(&group).into_iter().flatten();
        let members: Vec<&Instruction> = members.map(|it| &self.program.instructions[it]).collect();
        let results: Vec<Value> = members.iter().map(|member| member.outputs[0]).collect();
        let (mut expression, mut inputs, mut outputs) =
            (Expression::default(), Values::new(), Values::new());
        for (member, &result) in members.iter().zip(&results) {
            let arguments = member.inputs.iter().map(|&x| self.argument(x, &results, &mut inputs));
            expression.terms.extend(member.function().map(|function| Term {
                function,
                arguments: arguments.collect(),
                dtype: self.program.type_of(result).dtype,
            }));
            let inner_uses = members.iter().flat_map(|it| &it.inputs).filter(|&&x| x == result);
            if inner_uses.count() < self.uses[result.index()] {
                expression.outputs.push(expression.terms.len() - 1);
                outputs.push(result);
            }
            self.group_of[result.index()] = None;
        }
        // Profiles show the group under the node that takes most of its time.
        let is_costly = |it: &&&Instruction| {
            use Function::{Erf, Exp, Log, Pow, Sigmoid, Special, Tanh};
            matches!(it.function(), Some(Erf | Exp | Log | Pow | Sigmoid | Special(_) | Tanh))
        };
        let node = members
            .iter()
            .rfind(is_costly)
            .unwrap_or(&&self.program.instructions[group])
            .node
            .clone();
        let op = Op::Compute(Primitive::Map(expression));
        self.order.push(self.program.instructions.len() + self.fused.len());
        self.fused.push(Instruction { op, inputs, outputs, node });
    }

    fn argument(&self, value: Value, results: &[Value], inputs: &mut Values) -> Argument {
        if let Some(term) = results.iter().position(|&result| result == value) {
            return Argument::Term(term);
        }
        if let Some(only) = self.program.as_number(value, &self.producers) {
            return Argument::Constant(only);
        }
        Argument::Input(inputs.iter().position(|&input| input == value).unwrap_or_else(|| {
            inputs.push(value);
            inputs.len() - 1
        }))
    }
}
