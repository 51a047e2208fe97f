//! An executable as bytes: its interface, and its forward graph as it was traced. The bytes hold no machine code and
//! no backward pass.

use std::collections::HashSet;

use pelton_ir::{Graph, Result, Type, encode_structs, encoding, ensure};
use pelton_tensor::boundary::{Boundary, Homes, Interface, Port, Source};
use pelton_tensor::host;
use pelton_tensor::trace::{Recording, TracedGraph, extract};

use crate::Executable;

struct Saved {
    interface: Interface,
    graph: Graph,
}

encode_structs! {
    Saved { interface, graph }
}

impl Executable {
    /// Encodes the executable in a form that every later release reads.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        ensure!(
            !self.boundary.has_input_views(),
            Unsupported,
            "cannot save a function that changes a tensor and also uses a view of it from outside; take the view inside"
        );
        self.encoded()
    }

    fn encoded(&self) -> Result<Vec<u8>> {
        let (whole, outputs) = (self.graph(), self.boundary.visible_outputs());
        let graph = extract(whole, whole.inputs(), whole.nodes(), &whole.outputs()[..outputs])?;
        Ok(encoding::to_bytes(&Saved { interface: self.interface().clone(), graph }))
    }

    /// Decodes an executable, which passes no gradients. The bytes need not be trusted, since all of them are checked.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Saved { interface, graph } = encoding::from_bytes(bytes, "the program")?;
        graph.check_measures()?;
        ensure!(!graph.has_effects(), Value, "the program calls back into its host");
        check_agreement(&interface, &graph)?;
        let host = host()?;
        let [ports, results, node_devices] = [interface.ports.len(), interface.fallbacks.len(), graph.nodes().len()]
            .map(|count| vec![host.clone(); count]);
        let boundary = Boundary::new(interface, Homes { ports, results });
        let forward = TracedGraph { graph, main: host.clone(), node_devices };
        let executable = Self::new(Recording { boundary, forward, backward: None, stages: Vec::new() })?;
        // Compiling now refuses a graph that could not run.
        executable.forward.latest()?;
        Ok(executable)
    }

    /// The BLAKE3 hash of [`Self::to_bytes`], which is the same in every process and on every machine.
    pub fn fingerprint(&self) -> Result<String> {
        Ok(blake3::hash(&self.encoded()?).to_string())
    }
}

/// Checks that a decoded interface describes the inputs and outputs of the decoded graph.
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
