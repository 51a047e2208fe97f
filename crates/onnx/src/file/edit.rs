//! Builds and edits ONNX's messages.

use std::collections::HashSet;

use pelton_ir::Result;
use prost::Message;

use super::order::reads;
use super::proto::*;

impl AttributeProto {
    fn blank(name: &str, kind: i32) -> Self {
        Self { name: Some(name.into()), kind: Some(kind), ..Default::default() }
    }

    pub fn int(name: &str, value: i64) -> Self {
        Self { i: Some(value), ..Self::blank(name, kind::INT) }
    }

    pub fn counts(name: &str, values: impl IntoIterator<Item = usize>) -> Self {
        Self { ints: values.into_iter().map(|value| value as i64).collect(), ..Self::blank(name, kind::INTS) }
    }

    pub fn float(name: &str, value: f64) -> Self {
        Self { f: Some(value as f32), ..Self::blank(name, kind::FLOAT) }
    }

    pub fn text(name: &str, value: &'static str) -> Self {
        Self { s: Some(value.into()), ..Self::blank(name, kind::STRING) }
    }

    pub fn tensor(name: &str, value: TensorProto) -> Self {
        Self { t: Some(value.into()), ..Self::blank(name, kind::TENSOR) }
    }

    pub fn graph(name: &str, value: GraphProto) -> Self {
        Self { g: Some(value.into()), ..Self::blank(name, kind::GRAPH) }
    }
}

impl NodeProto {
    /// An operator outside the default domain has its domain in front, as in `com.microsoft.MatMulNBits`.
    pub fn new(op: &str, inputs: &[&str], output: &str) -> Self {
        let input = inputs.iter().map(|&name| name.into()).collect();
        let (domain, op) = op.rsplit_once('.').map_or((None, op), |(domain, op)| (Some(domain.into()), op));
        Self { op_type: Some(op.into()), domain, input, output: vec![output.into()], ..Default::default() }
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute.iter().find(|attribute| attribute.name() == name)?.i
    }

    /// For a Transpose of a matrix, whether it changes anything.
    pub fn reverses_two_axes(&self) -> bool {
        self.attribute.iter().all(|attribute| attribute.ints == [1, 0])
    }

    pub fn subgraphs(&mut self) -> impl Iterator<Item = &mut GraphProto> {
        self.attribute.iter_mut().filter_map(|attribute| attribute.g.as_deref_mut())
    }
}

impl SparseTensorProto {
    pub fn name(&self) -> &str {
        self.values.as_ref().map_or("", TensorProto::name)
    }
}

impl ShapeProto {
    pub fn fixed(lens: &[i64]) -> Self {
        Self { dim: lens.iter().map(|&len| DimensionProto { dim_value: Some(len), ..Default::default() }).collect() }
    }
}

impl ValueInfo {
    pub fn new(name: &str, ty: Option<TypeProto>) -> Self {
        Self { name: Some(name.into()), ty, ..Default::default() }
    }

    /// `element` is ONNX's number for the element type. If it is 0, which means unknown, no type is declared.
    pub fn tensor(name: &str, element: i32, shape: Option<ShapeProto>) -> Self {
        let tensor_type = Some(TensorTypeProto { elem_type: Some(element), shape });
        Self::new(name, (element != 0).then(|| TypeProto { tensor_type, ..Default::default() }))
    }

    /// The result is empty unless the value is declared as a tensor.
    pub fn tensor_type(&self) -> TensorTypeProto {
        self.ty.as_ref().and_then(|ty| ty.tensor_type.clone()).unwrap_or_default()
    }
}

impl ModelProto {
    /// Imports Microsoft's domain, if a node uses it and the model does not import it yet.
    pub fn import_extensions(&mut self) {
        const DOMAIN: &str = "com.microsoft";
        let mut is_used = false;
        self.graph
            .iter()
            .for_each(|graph| graph.visit(&mut |it| is_used |= it.node.iter().any(|it| it.domain() == DOMAIN)));
        if is_used && self.opset_import.iter().all(|import| import.domain() != DOMAIN) {
            self.opset_import.push(OperatorSetId { domain: Some(DOMAIN.into()), version: Some(1) });
        }
    }
}

impl GraphProto {
    /// Visits this graph and all its subgraphs.
    pub fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a Self)) {
        visit(self);
        self.node.iter().flat_map(|node| &node.attribute).flat_map(|it| &it.g).for_each(|inner| inner.visit(visit));
    }

    /// Gives a function that makes names which no value has yet, each as close to its argument as can be.
    pub fn fresh_names(&self) -> impl FnMut(&str) -> String + use<> {
        let mut taken = HashSet::new();
        self.visit(&mut |graph| taken.extend(graph.names().map(str::to_owned)));
        move |wanted| {
            let mut names = std::iter::once(wanted.to_owned()).chain((1..).map(|count| format!("{wanted}_{count}")));
            names.find(|name| taken.insert(name.clone())).expect("the names have no end")
        }
    }

    /// Gives the names of the values that the graph defines.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let given = self.input.iter().map(ValueInfo::name).chain(self.initializer.iter().map(|tensor| tensor.name()));
        given.chain(self.node.iter().flat_map(|node| &node.output).map(String::as_str)).filter(|name| !name.is_empty())
    }

    /// A hint declares the type of an inner value. Nothing depends on hints, so a corrupt one is left out.
    pub fn hints(&self) -> impl Iterator<Item = ValueInfo> {
        self.value_info.iter().filter_map(|bytes| ValueInfo::decode(bytes.clone()).ok())
    }

    /// Replaces the outputs, but lists each name once. The former outputs' types stay as hints.
    pub fn set_outputs(&mut self, mut outputs: Vec<ValueInfo>) {
        let mut declared = HashSet::new();
        outputs.retain(|output| declared.insert(output.name().to_owned()));
        declared.extend(self.input.iter().map(|input| input.name().to_owned()));
        let hints = std::mem::replace(&mut self.output, outputs).into_iter().chain(self.hints());
        let hints = hints.filter(|hint| declared.insert(hint.name().to_owned()));
        self.value_info = hints.map(|hint| hint.encode_to_vec().into()).collect();
    }

    /// Drops all that the outputs do not need, in subgraphs too, but keeps the inputs that `keeps` accepts.
    /// The nodes must be in order.
    pub fn prune(&mut self, keeps: &dyn Fn(&str) -> bool) -> Result<()> {
        let mut needed: HashSet<_> = self.output.iter().map(|output| output.name().to_owned()).collect();
        for mut node in std::mem::take(&mut self.node).into_iter().rev() {
            if node.output.iter().any(|name| needed.contains(name)) {
                node.subgraphs().try_for_each(|inner| inner.prune(&|_| true))?;
                needed.extend(reads(&mut node)?);
                self.node.push(node);
            }
        }
        self.node.reverse();
        self.input.retain(|input| needed.contains(input.name()) || keeps(input.name()));
        self.initializer.retain(|tensor| needed.contains(tensor.name()));
        self.value_info.retain(|hint| ValueInfo::decode(hint.clone()).is_ok_and(|hint| needed.contains(hint.name())));
        Ok(())
    }
}
