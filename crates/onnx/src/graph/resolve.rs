//! From a file's names and attributes to a [`Model`].

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::{Error, Result, bail, ensure, error};

use super::{Body, Constant, Dimension, Id, Model, Need, Node, Port, Problem, ValueType, precision, types};
use crate::file::File;
use crate::file::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetId, ValueInfo};
use crate::ops::{self, Attributes, Constraints, Declared, Signature};
use crate::value::Value;

/// Inlining functions may add at most so many nodes, inputs, outputs and attributes.
const MOST_PARTS: usize = 1_000_000;
/// Calls and subgraphs may be nested at most so deep.
const MOST_DEPTH: usize = 48;

/// The names that a node can use. A function's input that the caller left out is None.
struct Scope<'a, 'outer> {
    names: HashMap<&'a str, Option<Id>>,
    outer: Option<&'outer Scope<'a, 'outer>>,
    place: &'outer Place<'a>,
}

/// The main graph, or one call of a function.
struct Place<'a> {
    opsets: &'a [OperatorSetId],
    /// What references to attributes stand for.
    arguments: HashMap<&'a str, &'a AttributeProto>,
    /// Goes before the names of nodes and constants.
    prefix: String,
}

impl<'a> Scope<'a, '_> {
    /// Gives None for an optional input that is left out.
    fn find(&self, name: &str) -> Result<Option<Id>> {
        if name.is_empty() {
            return Ok(None);
        }
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        scopes.find_map(|scope| scope.names.get(name).copied()).ok_or_else(|| undefined(name))
    }

    /// What the outermost scope calls so, whatever a subgraph does. A function's names are its own.
    fn in_main_graph(&self, name: &str) -> Option<Id> {
        let outermost = std::iter::successors(Some(self), |scope| scope.outer).last()?;
        outermost.names.get(name).copied().flatten().filter(|_| self.place.prefix.is_empty())
    }

    fn define(&mut self, name: &'a str, id: Option<Id>) -> Result<()> {
        ensure!(name.is_empty() || self.names.insert(name, id).is_none(), Value, "the value {name:?} is defined twice");
        Ok(())
    }
}

struct Resolver<'a> {
    file: &'a File,
    functions: HashMap<(&'a str, &'a str, &'a str), &'a FunctionProto>,
    constants: Vec<Constant>,
    /// A function's constant is one value, however often the function is called.
    by_site: HashMap<usize, Id>,
    /// Each problem has the values that cannot be computed because of it.
    problems: Vec<(Problem, Vec<Id>)>,
    /// The name of an input, and the answer that it is taken to give to each If.
    assumed: Option<(&'a str, bool)>,
    value_count: usize,
    parts: usize,
    depth: usize,
}

impl Model {
    /// With `wanted`, the model is only the part of the graph that gives those values. It may have [`Model::problems`].
    pub fn new(file: Arc<File>, wanted: Option<&[String]>) -> Result<Self> {
        Self::resolved(file, wanted, None)
    }

    /// The same model, but each If whose condition is the input `name` has given way to the branch that `holds` chooses.
    pub(crate) fn assuming(&self, name: &str, holds: bool) -> Result<Self> {
        let outputs: Vec<_> = self.outputs.iter().map(|port| port.name.clone()).collect();
        Self::resolved(self.file.clone(), Some(&outputs), Some((name, holds)))
    }

    fn resolved(file: Arc<File>, wanted: Option<&[String]>, assumed: Option<(&str, bool)>) -> Result<Self> {
        let functions = file.proto.functions.iter().map(|f| ((f.domain(), f.name(), f.overload()), f)).collect();
        let (constants, by_site, problems) = Default::default();
        let mut resolver = Resolver {
            file: &file,
            functions,
            constants,
            by_site,
            problems,
            assumed,
            value_count: 0,
            parts: 0,
            depth: 0,
        };
        let place = Place { opsets: &file.proto.opset_import, arguments: HashMap::new(), prefix: String::new() };
        ensure!(!place.opsets.is_empty(), Value, "it names no opset, so it is cut short or not an ONNX model");
        let (graph, mut scope) = (file.graph(), Scope { names: HashMap::new(), outer: None, place: &place });
        let mut body = resolver.graph(graph, &mut scope)?;

        let declared: HashMap<_, _> = graph.output.iter().map(|output| (output.name(), output)).collect();
        let all = || graph.output.iter().map(|output| output.name().to_owned()).collect();
        let names: Vec<String> = wanted.map_or_else(all, <[_]>::to_vec);
        ensure!(!names.is_empty(), Value, "it has no outputs");
        body.outputs =
            names.iter().map(|name| scope.find(name)?.ok_or_else(|| undefined(name))).collect::<Result<_>>()?;
        body.declared_outputs =
            names.iter().map(|name| declared.get(&**name).map(|info| declaration(info)).unwrap_or_default()).collect();
        let mut is_read = vec![false; resolver.value_count];
        body.settle(&mut is_read);

        let mut has_default = vec![false; resolver.value_count];
        resolver.constants.iter().for_each(|constant| has_default[constant.id] = true);
        let mut port = |name: &str, ty: Option<Result<ValueType>>, id: Id, has_default| {
            let ty = ty.transpose().unwrap_or_else(|error| {
                resolver.report(&error, "", vec![id]);
                None
            });
            Port { name: name.into(), ty: ty.unwrap_or(ValueType::Undeclared), has_default }
        };
        let outputs = names.iter().zip(&body.outputs);
        let outputs =
            outputs.map(|(name, &id)| port(name, declared.get(&**name).map(|info| ValueType::of(info)), id, false));
        let outputs = outputs.collect();
        let inputs = graph.input.iter().zip(&body.inputs);
        let mut inputs: Vec<_> =
            inputs.map(|(info, &id)| port(info.name(), Some(ValueType::of(info)), id, has_default[id])).collect();

        let Resolver { mut constants, mut problems, value_count, .. } = resolver;
        constants.retain(|constant| is_read[constant.id]);
        if wanted.is_some() {
            problems.retain(|(_, spoiled)| spoiled.iter().any(|&id| is_read[id]));
            // An input that the part has no use for can be left out, as if it had a default.
            inputs.iter_mut().zip(&body.inputs).filter(|(_, id)| !is_read[**id]).for_each(|(port, _)| {
                port.ty = ValueType::Optional(Box::new(port.ty.clone()));
            });
        }
        let (types, mismatches) = types::infer(&mut body, &constants, value_count);
        precision::defer_casts(&mut body, &types);
        let problems = problems.into_iter().map(|(problem, _)| problem).chain(mismatches).collect();
        Ok(Self { body, constants, types, inputs, outputs, problems, file })
    }
}

fn undefined(name: &str) -> Error {
    error!(Value, "the value {name:?} is no input, initializer or result of a node")
}

/// A type that Pelton lacks counts as none here. It is reported where the model takes, gives or stores such a value.
fn declaration(info: &ValueInfo) -> Declared {
    let ty = ValueType::of(info).unwrap_or(ValueType::Undeclared);
    let lens = ty.dimensions().map(|dimensions| dimensions.iter().map(Dimension::fixed).collect());
    Declared { name: info.name().into(), element: ty.element(), lens }
}

impl<'a> Resolver<'a> {
    fn new_id(&mut self) -> Id {
        self.value_count += 1;
        self.value_count - 1
    }

    fn report(&mut self, error: &Error, node: &str, spoiled: Vec<Id>) {
        self.problems.push((Problem::new(error, node), spoiled));
    }

    fn spend(&mut self, place: &Place<'_>, parts: usize) -> Result<()> {
        self.parts += if place.prefix.is_empty() { 0 } else { parts };
        ensure!(
            self.parts <= MOST_PARTS,
            Value,
            "with its functions inlined it has over {MOST_PARTS} nodes and values"
        );
        Ok(())
    }

    fn nested<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        ensure!(
            self.depth < MOST_DEPTH,
            Value,
            "its functions and subgraphs are recursive, or nested over {MOST_DEPTH} deep"
        );
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    fn graph(&mut self, graph: &'a GraphProto, scope: &mut Scope<'a, '_>) -> Result<Body> {
        self.spend(
            scope.place,
            graph.input.len() + graph.output.len() + graph.initializer.len() + graph.sparse_initializer.len(),
        )?;
        let (mut body, file) = (Body::default(), self.file);
        let dense = graph.initializer.iter().map(|tensor| (tensor.name(), file.site(tensor)));
        let sparse = graph.sparse_initializer.iter().map(|tensor| (tensor.name(), file.site(tensor)));
        for (name, site) in dense.chain(sparse) {
            let id = self.constant(name, file.stored[site].clone(), Some(site), true);
            scope.define(name, Some(id))?;
        }
        let mut defaults = scope.names.clone();
        for input in &graph.input {
            let default = defaults.remove(input.name()).flatten();
            // Old subgraphs list their initializers as inputs, and nothing is passed for those.
            if default.is_none() || scope.outer.is_none() {
                let id = default.unwrap_or_else(|| self.new_id());
                default.map_or_else(|| scope.define(input.name(), Some(id)), |_| Ok(()))?;
                body.inputs.push(id);
                body.declared_inputs.push(declaration(input));
            }
        }
        graph.node.iter().try_for_each(|node| self.node(node, scope, &mut body.nodes))?;
        for name in graph.output.iter().map(|output| output.name()) {
            body.outputs.push(scope.find(name)?.ok_or_else(|| undefined(name))?);
        }
        body.declared_outputs = graph.output.iter().map(declaration).collect();
        Ok(body)
    }

    fn constant(&mut self, name: &str, value: Result<Value>, site: Option<usize>, is_initializer: bool) -> Id {
        if let Some(&id) = site.and_then(|site| self.by_site.get(&site)) {
            return id;
        }
        let id = self.new_id();
        self.by_site.extend(site.map(|site| (site, id)));
        match value {
            Ok(value) => self.constants.push(Constant { id, name: name.into(), value, site, is_initializer }),
            Err(error) => self.report(&error, "", vec![id]),
        }
        id
    }

    fn node(&mut self, node: &'a NodeProto, scope: &mut Scope<'a, '_>, nodes: &mut Vec<Node>) -> Result<()> {
        let (place, label) = (scope.place, format!("{}{}", node.label(), within(&scope.place.prefix)));
        let lists = node.attribute.iter().map(|a| (a.ints.len() + a.floats.len() + a.strings.len()) / 16 + 1);
        self.spend(place, 1 + node.input.len() + node.output.len() + lists.sum::<usize>() + label.len() / 256)?;
        let inputs = node.input.iter().map(|name| scope.find(name).map_err(|error| error.within(&label)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let given = node.attribute.iter().filter_map(|attribute| match attribute.ref_attr_name() {
            "" => Some((attribute.name(), attribute)),
            reference => Some((attribute.name(), *place.arguments.get(reference)?)),
        });
        // Names that begin with two underscores are for the internal use of whoever wrote the file.
        let given: Vec<_> = given.filter(|(name, _)| !name.starts_with("__")).collect();
        let domain = ops::canonical_domain(node.domain());
        let operator =
            ops::opset(domain, place.opsets).and_then(|opset| Ok((ops::find(domain, node.op_type())?, opset)));
        // A function that stands in for a standard operator is only a fallback.
        if operator.is_err()
            && let Some(&function) = self.functions.get(&(node.domain(), node.op_type(), node.overload()))
        {
            let outputs = self.nested(|this| this.call(function, node, inputs, given, place, nodes))?;
            return node.output.iter().zip(outputs).try_for_each(|(name, id)| scope.define(name, id));
        }

        if let (Ok((ops::Operator { name: "If", .. }, _)), Some((input, holds))) = (&operator, self.assumed)
            && inputs == [scope.in_main_graph(input)]
            && let Some((_, chosen)) =
                given.iter().find(|(name, _)| *name == if holds { "then_branch" } else { "else_branch" })
            && let Some(branch) = chosen.g.as_deref()
        {
            let mut inner = Scope { names: HashMap::new(), outer: Some(scope), place };
            let body = self.nested(|this| this.graph(branch, &mut inner))?;
            nodes.extend(body.nodes);
            return node.output.iter().zip(body.outputs).try_for_each(|(name, id)| scope.define(name, Some(id)));
        }

        let (mut bodies, mut signatures) = (Vec::new(), Vec::new());
        for (name, graph) in given.iter().filter_map(|(name, attribute)| Some((*name, attribute.g.as_deref()?))) {
            let mut inner = Scope { names: HashMap::new(), outer: Some(scope), place };
            let body = self.nested(|this| this.graph(graph, &mut inner))?;
            signatures.push((
                name,
                Signature { position: bodies.len(), inputs: body.inputs.len(), outputs: body.outputs.len() },
            ));
            bodies.push(body);
        }
        let opset = operator.as_ref().map_or(0, |(_, opset)| *opset);
        let are_given = inputs.iter().map(Option::is_some).collect();
        let are_named = node.output.iter().map(|name| !name.is_empty()).collect();
        let attributes = Attributes::new(self.file, opset, given, signatures, are_given, are_named);
        if let (Ok((ops::Operator { name: "Constant", .. }, _)), [name]) = (&operator, &node.output[..]) {
            let (value, site) = ops::constant(&attributes);
            let id = self.constant(&format!("{}{name}", place.prefix), value, site, false);
            attributes.finish().into_iter().for_each(|error| self.report(&error, &label, vec![id]));
            return scope.define(name, Some(id));
        }
        let mut outputs = Vec::new();
        for name in &node.output {
            outputs.push((!name.is_empty()).then(|| self.new_id()));
            scope.define(name, outputs[outputs.len() - 1])?;
        }
        let (constraints, built) = match operator {
            Ok((operator, _)) => (Constraints::of(domain, node.op_type(), &attributes), operator.build(attributes)),
            Err(error) => (Constraints::default(), Err(vec![error])),
        };
        for error in built.as_ref().err().into_iter().flatten() {
            self.report(error, &label, outputs.iter().flatten().copied().collect());
        }
        let (name, op, lowering) = (format!("{}{}", place.prefix, node.name()), node.op_type().into(), built.ok());
        let (needs, releases) = ((0..inputs.len()).map(|at| Need::of(node.op_type(), at)).collect(), Vec::new());
        nodes.push(Node { name, op, label, lowering, inputs, outputs, bodies, constraints, needs, releases });
        Ok(())
    }

    /// Inlines the function, and gives its outputs.
    fn call(
        &mut self,
        function: &'a FunctionProto,
        node: &NodeProto,
        inputs: Vec<Option<Id>>,
        given: Vec<(&'a str, &'a AttributeProto)>,
        caller: &Place<'a>,
        nodes: &mut Vec<Node>,
    ) -> Result<Vec<Option<Id>>> {
        self.spend(
            caller,
            function.input.len() + function.output.len() + function.attribute.len() + function.attribute_proto.len(),
        )?;
        if inputs.len() > function.input.len() || node.output.len() > function.output.len() {
            bail!(Value, "{} has more inputs or outputs than its function", node.label());
        }
        let mut arguments: HashMap<_, _> =
            function.attribute_proto.iter().map(|default| (default.name(), default)).collect();
        let is_known =
            |name: &str| arguments.contains_key(name) || function.attribute.iter().any(|known| known == name);
        let unknown: Vec<_> = given.iter().map(|(name, _)| *name).filter(|name| !is_known(name)).collect();
        arguments.extend(given);
        let prefix =
            format!("{}{}/", caller.prefix, if node.name().is_empty() { function.name() } else { node.name() });
        let opsets = if function.opset_import.is_empty() { caller.opsets } else { &function.opset_import };
        let place = Place { opsets, arguments, prefix };
        let mut scope = Scope { names: HashMap::new(), outer: None, place: &place };
        let inputs = inputs.into_iter().chain(std::iter::repeat(None));
        function.input.iter().zip(inputs).try_for_each(|(name, id)| scope.define(name, id))?;
        function.node.iter().try_for_each(|node| self.node(node, &mut scope, nodes))?;
        let outputs = function.output.iter().map(|name| scope.find(name)).collect::<Result<Vec<_>>>()?;
        for name in unknown {
            let error = error!(Unsupported, "the attribute {name:?} is not supported");
            self.report(&error, &node.label(), outputs.iter().flatten().copied().collect());
        }
        Ok(outputs)
    }
}

fn within(prefix: &str) -> String {
    prefix.strip_suffix('/').map_or_else(String::new, |call| format!(" within {call:?}"))
}
