//! An executable as bytes: its interface, and its graph as traced. They hold no machine code, and nothing of the tape.

use std::collections::HashSet;

use pelton_ir::encoding::{self, Decode, Encode, Reader};
use pelton_ir::{Graph, Result, Type, encode_enums, encode_structs, ensure};

use super::{Aliases, Compiled, Executable, GradChange, Homes, Interface, Port, Source, Tracking};
use crate::host;
use crate::trace::copy::extract;
use crate::trace::{Guard, Relation};

struct Saved {
    interface: Interface,
    graph: Graph,
}

encode_structs! {
    Saved { interface, graph }
    Interface { ports, sources, fallbacks, guards }
    Guard { size, relation }
}

encode_enums! {
    Source "source of an input" {
        "value" Value(port),
        "grad" Grad(port),
    }
    GradChange "change of a gradient" {
        "none" None,
        "cleared" Cleared,
        "updated" Updated,
        "replaced" Replaced,
    }
    Relation "relation" {
        "zero" Zero,
        "not zero" NotZero,
        "not negative" NotNegative,
    }
}

impl Encode for Port {
    fn write(&self, out: &mut Vec<u8>) {
        self.ty.write(out);
        self.has_grad.write(out);
        self.is_written.write(out);
        self.grad_change.write(out);
    }
}

impl Decode for Port {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (ty, has_grad, is_written, grad_change) = (reader.read()?, reader.read()?, reader.read()?, reader.read()?);
        Ok(Self { ty, tracking: Tracking::Off, has_grad, is_written, grad_change })
    }
}

impl Executable {
    /// Bytes that every later release reads.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        ensure!(
            self.aliases.inputs.is_empty(),
            Unsupported,
            "cannot save a function that changes a tensor and also uses a view of it from outside; take the view inside"
        );
        self.encoded()
    }

    fn encoded(&self) -> Result<Vec<u8>> {
        let (whole, outputs) = (self.graph(), self.fallbacks.len() + self.writes.len());
        let graph = extract(whole, whole.inputs(), whole.nodes(), &whole.outputs()[..outputs])?;
        Ok(encoding::to_bytes(&Saved { interface: self.interface.clone(), graph }))
    }

    /// Takes any bytes. The result is off the tape.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Saved { interface, graph } = encoding::from_bytes(bytes, "the program")?;
        graph.check_measures()?;
        ensure!(!graph.has_effects(), Value, "the program calls back into its host");
        check_agreement(&interface, &graph)?;
        let host = host()?;
        let [ports, results, nodes] = [interface.ports.len(), interface.fallbacks.len(), graph.nodes().len()]
            .map(|count| vec![host.clone(); count]);
        let forward = Compiled::new(graph, host.clone(), nodes);
        forward.latest()?;
        Self::traced(
            interface,
            Aliases::default(),
            Homes { ports, results, marks: Vec::new() },
            forward,
            Vec::new(),
            None,
        )
    }

    /// The BLAKE3 hash of [`Self::to_bytes`], which is the same in every process and on every machine.
    pub fn fingerprint(&self) -> Result<String> {
        Ok(blake3::hash(&self.encoded()?).to_string())
    }
}

fn check_agreement(Interface { ports, sources, fallbacks, .. }: &Interface, graph: &Graph) -> Result<()> {
    let is_of = |value, port: &Port| matches!(graph.type_of(value), Type::Tensor(ty) if *ty == port.ty);
    let supplies = |(source, &input): (&Source, _)| match *source {
        Source::Value(at) => ports.get(at).is_some_and(|port| is_of(input, port)),
        Source::Grad(at) => ports.get(at).is_some_and(|port| is_of(input, port) && port.has_grad == Some(true)),
    };
    let are_distinct = sources.iter().collect::<HashSet<_>>().len() == sources.len();
    ensure!(
        are_distinct && sources.len() == graph.inputs().len() && sources.iter().zip(graph.inputs()).all(supplies),
        Value,
        "the program's inputs are not those of its graph"
    );
    let writes = |port: &Port| usize::from(port.is_written) + usize::from(port.grad_change.has_output());
    let written: Vec<_> = ports.iter().flat_map(|port| std::iter::repeat_n(port, writes(port))).collect();
    ensure!(
        graph.outputs().len() == fallbacks.len() + written.len()
            && graph.outputs().iter().all(|&output| graph.type_of(output).tensor().is_ok())
            && graph.outputs()[fallbacks.len()..].iter().zip(written).all(|(&output, port)| is_of(output, port)),
        Value,
        "the program's outputs are not those of its graph"
    );
    Ok(())
}
