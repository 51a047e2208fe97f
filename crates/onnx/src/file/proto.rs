//! ONNX's protobuf messages. Parts that Pelton never looks into stay as bytes, and so are saved as they came.

#![expect(non_camel_case_types, reason = "the types below have protobuf's names")]

type optional<T> = Option<T>;
type repeated<T> = Vec<T>;
type message<T> = T;
type int32 = i32;
type int64 = i64;
type uint64 = u64;
type float = f32;
type double = f64;
type string = String;
/// A field of this type is a slice of the mapped file, so decoding does not copy it.
type bytes = ::bytes::Bytes;

/// Declares a struct for each message. The fields are written as in `onnx.proto`, so that the two can be compared.
macro_rules! messages {
    ($($name:ident {
        $($label:ident $kind:ident $(($inner:ty))? $field:ident = $tag:tt $([packed = $packed:tt])?;)+
    })+) => {$(
        #[derive(Clone, PartialEq, prost::Message)]
        // The `Debug` that prost derives would take the type `bytes` for a `Vec<u8>`.
        #[prost(skip_debug)]
        pub struct $name {
            $(#[prost($kind, $label, tag = $tag $(, packed = $packed)?)] pub $field: $label<$kind<$($inner)?>>,)+
        }
    )+};
}

messages! {
    ModelProto {
        optional int64 ir_version = 1;
        optional string producer_name = 2;
        optional string producer_version = 3;
        optional string domain = 4;
        optional int64 model_version = 5;
        optional bytes doc_string = 6;
        optional message(GraphProto) graph = 7;
        repeated message(OperatorSetId) opset_import = 8;
        repeated message(Entry) metadata_props = 14;
        repeated bytes training_info = 20;
        repeated message(FunctionProto) functions = 25;
        repeated bytes configuration = 26;
    }

    OperatorSetId {
        optional string domain = 1;
        optional int64 version = 2;
    }

    Entry {
        optional bytes key = 1;
        optional bytes value = 2;
    }

    GraphProto {
        repeated message(NodeProto) node = 1;
        optional string name = 2;
        repeated message(TensorProto) initializer = 5;
        optional bytes doc_string = 10;
        repeated message(ValueInfo) input = 11;
        repeated message(ValueInfo) output = 12;
        repeated bytes value_info = 13;
        repeated bytes quantization_annotation = 14;
        repeated message(SparseTensorProto) sparse_initializer = 15;
        repeated bytes metadata_props = 16;
    }

    FunctionProto {
        optional string name = 1;
        repeated string input = 4;
        repeated string output = 5;
        repeated string attribute = 6;
        repeated message(NodeProto) node = 7;
        optional bytes doc_string = 8;
        repeated message(OperatorSetId) opset_import = 9;
        optional string domain = 10;
        repeated message(AttributeProto) attribute_proto = 11;
        repeated bytes value_info = 12;
        optional string overload = 13;
        repeated bytes metadata_props = 14;
    }

    NodeProto {
        repeated string input = 1;
        repeated string output = 2;
        optional string name = 3;
        optional string op_type = 4;
        repeated message(AttributeProto) attribute = 5;
        optional bytes doc_string = 6;
        optional string domain = 7;
        optional string overload = 8;
        repeated bytes metadata_props = 9;
        repeated bytes device_configurations = 10;
    }

    AttributeProto {
        optional string name = 1;
        optional float f = 2;
        optional int64 i = 3;
        optional bytes s = 4;
        optional message(Box<TensorProto>) t = 5;
        optional message(Box<GraphProto>) g = 6;
        repeated float floats = 7 [packed = false];
        repeated int64 ints = 8 [packed = false];
        repeated bytes strings = 9;
        repeated bytes tensors = 10;
        repeated bytes graphs = 11;
        optional bytes doc_string = 13;
        optional bytes tp = 14;
        repeated bytes type_protos = 15;
        optional int32 kind = 20;
        optional string ref_attr_name = 21;
        optional message(Box<SparseTensorProto>) sparse_tensor = 22;
        repeated bytes sparse_tensors = 23;
    }

    TensorProto {
        repeated int64 dims = 1 [packed = false];
        optional int32 data_type = 2;
        optional bytes segment = 3;
        repeated float float_data = 4;
        repeated int32 int32_data = 5;
        repeated bytes string_data = 6;
        repeated int64 int64_data = 7;
        optional string name = 8;
        optional bytes raw_data = 9;
        repeated double double_data = 10;
        repeated uint64 uint64_data = 11;
        optional bytes doc_string = 12;
        repeated message(Entry) external_data = 13;
        optional int32 data_location = 14;
        repeated bytes metadata_props = 16;
    }

    SparseTensorProto {
        optional message(TensorProto) values = 1;
        optional message(TensorProto) indices = 2;
        repeated int64 dims = 3 [packed = false];
    }

    ValueInfo {
        optional string name = 1;
        optional message(TypeProto) ty = 2;
        optional bytes doc_string = 3;
        repeated bytes metadata_props = 4;
    }

    TypeProto {
        optional message(TensorTypeProto) tensor_type = 1;
        optional message(Box<InnerType>) sequence_type = 4;
        optional bytes map_type = 5;
        optional bytes denotation = 6;
        optional bytes opaque_type = 7;
        optional message(TensorTypeProto) sparse_tensor_type = 8;
        optional message(Box<InnerType>) optional_type = 9;
    }

    InnerType {
        optional message(TypeProto) elem_type = 1;
    }

    TensorTypeProto {
        optional int32 elem_type = 1;
        optional message(ShapeProto) shape = 2;
    }

    ShapeProto {
        repeated message(DimensionProto) dim = 1;
    }

    DimensionProto {
        optional int64 dim_value = 1;
        optional string dim_param = 2;
        optional bytes denotation = 3;
    }
}

/// The values of `AttributeProto::kind`.
pub mod kind {
    pub const FLOAT: i32 = 1;
    pub const INT: i32 = 2;
    pub const STRING: i32 = 3;
    pub const TENSOR: i32 = 4;
    pub const GRAPH: i32 = 5;
    pub const FLOATS: i32 = 6;
    pub const INTS: i32 = 7;
    pub const STRINGS: i32 = 8;
    pub const SPARSE_TENSOR: i32 = 11;
}

/// The `data_location` of a tensor whose data is in another file.
pub const EXTERNAL: i32 = 1;

/// Decodes text that only people read, and so need not be valid UTF-8.
pub fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
