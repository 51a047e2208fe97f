//! Writes a checkpoint from front to back, so that tensors stream to the file a piece at a time.
//!
//! The builder of the `flatbuffers` crate cannot do that: it works from back to front, on a copy of all the data.

use pelton_ir::{Result, Size, ensure};
use pelton_tensor::Tensor;

use self::Field::{Absent, Data, Scalar, Table, Tables, Vector};
use super::{ByName, Checkpoint, Group, IDENTIFIER, MARK, VERSION, element_code};
use crate::source::Sink;

/// `file` receives the bytes of the checkpoint. If the tensors take more than `most_inline` bytes, the first of them go
/// to `data_file` until the others fit. Otherwise `data_file` is never called.
pub fn write(checkpoint: &Checkpoint, most_inline: usize, file: Sink<'_>, data_file: Sink<'_>) -> Result<()> {
    let Checkpoint { parameters, is_nominal, groups, properties: (ints, floats, texts) } = checkpoint;
    let values = parameters.values().map(|(value, _)| value).filter(|_| !is_nominal);
    let moments = groups.values().flat_map(|group| group.moments.values()).flat_map(|moments| moments.values());
    let total: usize = values.chain(moments).map(|value| value.ty().known_bytes()).sum();
    let mut data = DataFile { contents: Contents::default(), excess: total.saturating_sub(most_inline) };

    let [trained, frozen] = [true, false].map(|wanted| {
        let chosen = parameters.iter().filter(|(_, (_, trains))| *trains == wanted);
        Tables(chosen.map(|(name, (value, _))| data.tensor(name, value, *is_nominal)).collect())
    });
    let module = vec![trained, frozen, Scalar((*is_nominal).into()), Scalar((total > most_inline).into())];
    let groups = groups.iter().map(|(name, group)| data.group(name, group)).collect();
    let properties = vec![pairs(ints, |&int| Scalar(int)), pairs(floats, float), pairs(texts, |value| text(value))];
    let root = vec![Scalar(VERSION.into()), Table(module), Tables(groups), Table(properties)];

    let mut buffer = Contents::default();
    let header = buffer.append(&[[0; 4], *IDENTIFIER].concat(), 1);
    buffer.link(header, 0, Table(root));
    ensure!(buffer.len < 1 << 31, Value, "what must be in the checkpoint's own file is over 2 GiB");
    let checksums = [buffer.write(file)?, data.contents.write(data_file)?];
    file(&[MARK, checksums.map(u32::to_le_bytes).as_flattened()].concat())
}

/// A field of a FlatBuffer's table. A table lists its fields in the schema's order.
enum Field<'a> {
    Absent,
    /// Every scalar takes eight bytes, which aligns them all. A narrower one is in the low bytes.
    Scalar(i64),
    /// A vector has its count of elements, and their bytes.
    Vector(usize, Vec<u8>),
    Data(&'a Tensor),
    Table(Vec<Self>),
    Tables(Vec<Self>),
}

fn text<'a>(text: &str) -> Field<'a> {
    Vector(text.len(), [text.as_bytes(), &[0]].concat())
}

fn float(value: &f32) -> Field<'_> {
    Scalar(value.to_bits().into())
}

/// Makes a list of tables that each hold a name and a value.
fn pairs<'a, T>(map: &'a ByName<T>, mut field: impl FnMut(&'a T) -> Field<'a>) -> Field<'a> {
    Tables(map.iter().map(|(name, value)| Table(vec![text(name), field(value)])).collect())
}

struct DataFile<'a> {
    contents: Contents<'a>,
    /// So many more bytes of tensors must go to the data file.
    excess: usize,
}

impl<'a> DataFile<'a> {
    fn group(&mut self, name: &str, group: &'a Group) -> Field<'a> {
        let states =
            pairs(&group.moments, |own| Tables(own.iter().map(|(name, x)| self.tensor(name, x, false)).collect()));
        Table(vec![text(name), Scalar(group.step), float(&group.initial_rate), states])
    }

    /// Gives the tensor's table, and takes its data if the FlatBuffer has no room for that.
    fn tensor(&mut self, name: &str, value: &'a Tensor, is_nominal: bool) -> Field<'a> {
        let (shape, size) =
            if is_nominal { (&[][..], 0) } else { (value.shape().as_slice(), value.ty().known_bytes()) };
        let dims = Vector(shape.len(), shape.iter().filter_map(Size::constant).flat_map(i64::to_le_bytes).collect());
        let mut fields = vec![text(name), Absent, dims, Scalar(element_code(value.dtype()).into())];
        if size == 0 {
            fields.push(Vector(0, Vec::new()));
        } else if self.excess == 0 {
            fields.push(Data(value));
        } else {
            self.excess = self.excess.saturating_sub(size);
            fields.extend([Absent, Absent, Scalar(self.contents.append(&[], 8).position as i64)]);
            self.contents.append_tensor(value);
        }
        Table(fields)
    }
}

/// The contents of a file, in which the data of tensors is only referred to.
#[derive(Default)]
struct Contents<'a> {
    bytes: Vec<u8>,
    /// Each tensor has the index in `bytes` before which its data goes.
    tensors: Vec<(usize, &'a Tensor)>,
    len: usize,
}

/// Where some bytes are, both in [`Contents::bytes`] and in the file.
#[derive(Clone, Copy)]
struct Place {
    index: usize,
    position: usize,
}

impl<'a> Contents<'a> {
    fn append(&mut self, bytes: &[u8], alignment: usize) -> Place {
        let position = self.len.next_multiple_of(alignment);
        let index = self.bytes.len() + position - self.len;
        self.bytes.resize(index, 0);
        self.bytes.extend(bytes);
        self.len = position + bytes.len();
        Place { index, position }
    }

    fn append_tensor(&mut self, tensor: &'a Tensor) {
        self.tensors.push((self.bytes.len(), tensor));
        self.len += tensor.ty().known_bytes();
    }

    /// Appends the length of a vector so that the elements after it are aligned to eight bytes.
    fn append_length(&mut self, len: usize) -> Place {
        self.append(&[0; 8][..(self.len + 4).wrapping_neg() % 8], 1);
        self.append(&(len as u32).to_le_bytes(), 1)
    }

    fn set(&mut self, place: Place, offset: usize, bytes: &[u8]) {
        self.bytes[place.index + offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Stores a field at `offset` bytes after `holder`. All but a scalar is appended, since offsets only point forward.
    fn link(&mut self, holder: Place, offset: usize, field: Field<'a>) {
        let target = match field {
            Absent => return,
            Scalar(value) => return self.set(holder, offset, &value.to_le_bytes()),
            Vector(len, bytes) => (self.append_length(len), self.append(&bytes, 1)).0,
            Data(tensor) => (self.append_length(tensor.ty().known_bytes()), self.append_tensor(tensor)).0,
            Table(fields) => self.append_table(fields),
            Tables(tables) => {
                let list = self.append(&vec![0; 4 + 4 * tables.len()], 4);
                self.set(list, 0, &(tables.len() as u32).to_le_bytes());
                (1..).zip(tables).for_each(|(count, table)| self.link(list, 4 * count, table));
                list
            }
        };
        self.set(holder, offset, &((target.position - holder.position - offset) as u32).to_le_bytes());
    }

    /// A table comes after its vtable, which has its own length, the table's length, and the offset of each field.
    fn append_table(&mut self, fields: Vec<Field<'a>>) -> Place {
        let mut vtable = vec![4 + 2 * fields.len() as u16, 8];
        for field in &fields {
            let is_present = !matches!(field, Absent);
            vtable.push(if is_present { vtable[1] } else { 0 });
            vtable[1] += 8 * u16::from(is_present);
        }
        let start = self.append(bytemuck::cast_slice(&vtable), 2);
        let table = self.append(&vec![0; vtable[1].into()], 8);
        self.set(table, 0, &((table.position - start.position) as u32).to_le_bytes());
        fields.into_iter().zip(&vtable[2..]).for_each(|(field, &offset)| self.link(table, offset.into(), field));
        table
    }

    /// Gives the CRC-32 of the very pieces that were written, since another thread may be changing a tensor's memory.
    fn write(&self, sink: Sink<'_>) -> Result<u32> {
        let (mut hasher, mut done) = (crc32fast::Hasher::new(), 0);
        let mut emit = |piece: &[u8]| {
            hasher.update(piece);
            if piece.is_empty() { Ok(()) } else { sink(piece) }
        };
        for &(index, tensor) in &self.tensors {
            emit(&self.bytes[std::mem::replace(&mut done, index)..index])?;
            tensor.read_in_pieces(&mut emit)?;
        }
        emit(&self.bytes[done..]).map(|()| hasher.finalize())
    }
}
