//! Changes one field of a protobuf message, and keeps the lengths around it right, which changed bytes seldom do.

use crate::dice::Dice;

/// Small numbers, which are axes, types and flags, and those at which arithmetic overflows.
#[rustfmt::skip]
const NUMBERS: [i64; 24] = [
    0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, -1, -2, -3, 65,
    i32::MAX as i64, 1 << 32, 1 << 40, 1 << 59, i64::MAX, i64::MIN,
];
const FLOATS: [f32; 7] = [0.0, -1.0, 0.5, 1e-30, 1e30, f32::INFINITY, f32::NAN];
const DEEPEST: usize = 16;

#[derive(Clone)]
enum Field {
    Number(u64),
    Float([u8; 4]),
    Bytes(Vec<u8>),
    Message(Message),
}

/// Each field with its key.
#[derive(Clone)]
struct Message(Vec<(u64, Field)>);

/// None if the bytes are no message.
pub fn mutate(bytes: &[u8], seed: u32) -> Option<Vec<u8>> {
    let (mut message, mut dice) = (Message::read(bytes, 0)?, Dice(seed.into()));
    message.change(&mut dice.below(message.field_count().max(1)), &mut dice);
    Some(message.to_bytes())
}

impl Message {
    /// Without a schema, whatever can be read as a message is taken for one.
    fn read(mut rest: &[u8], depth: usize) -> Option<Self> {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let key = read_number(&mut rest).filter(|key| key >> 3 != 0 && depth < DEEPEST)?;
            let field = match key & 7 {
                0 => Field::Number(read_number(&mut rest)?),
                5 => Field::Float(rest.split_off(..4)?.try_into().ok()?),
                2 => {
                    let len = read_number(&mut rest)? as usize;
                    let bytes = rest.split_off(..len)?;
                    Self::read(bytes, depth + 1).map_or_else(|| Field::Bytes(bytes.into()), Field::Message)
                }
                _ => return None,
            };
            fields.push((key, field));
        }
        Some(Self(fields))
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (key, field) in &self.0 {
            write_number(*key, &mut out);
            match field {
                Field::Number(number) => write_number(*number, &mut out),
                Field::Float(bytes) => out.extend(bytes),
                Field::Bytes(bytes) => write_bytes(bytes, &mut out),
                Field::Message(inner) => write_bytes(&inner.to_bytes(), &mut out),
            }
        }
        out
    }

    fn field_count(&self) -> usize {
        self.0
            .iter()
            .map(|(_, field)| if let Field::Message(inner) = field { 1 + inner.field_count() } else { 1 })
            .sum()
    }

    /// Changes the field that follows `skipped` others, inner ones included. Tells whether it was here.
    fn change(&mut self, skipped: &mut usize, dice: &mut Dice) -> bool {
        for at in 0..self.0.len() {
            if *skipped == 0 {
                self.change_at(at, dice);
                return true;
            }
            *skipped -= 1;
            if let Field::Message(inner) = &mut self.0[at].1
                && inner.change(skipped, dice)
            {
                return true;
            }
        }
        false
    }

    fn change_at(&mut self, at: usize, dice: &mut Dice) {
        match (dice.below(8), &mut self.0[at].1) {
            (2.., Field::Number(number)) => *number = dice.pick(&NUMBERS) as u64,
            (2.., Field::Float(bytes)) => *bytes = dice.pick(&FLOATS).to_le_bytes(),
            // A tensor's raw data.
            (4.., Field::Bytes(bytes)) if bytes.len().is_multiple_of(8) => {
                let word = dice.below(bytes.len() / 8) * 8;
                bytes[word..word + 8].copy_from_slice(&dice.pick(&NUMBERS).to_le_bytes());
            }
            (2.., Field::Bytes(bytes)) if bytes.len().is_multiple_of(4) => {
                let word = dice.below(bytes.len() / 4) * 4;
                bytes[word..word + 4].copy_from_slice(&dice.pick(&FLOATS).to_le_bytes());
            }
            // All of a kind, such as each axis of a shape.
            (7, _) => {
                let key = self.0[at].0;
                self.0.retain(|(other, _)| *other != key);
            }
            (roll, _) if roll % 2 == 0 => drop(self.0.remove(at)),
            _ => self.0.insert(at, self.0[at].clone()),
        }
    }
}

fn read_number(rest: &mut &[u8]) -> Option<u64> {
    let len = rest.iter().take(10).position(|byte| byte & 128 == 0)? + 1;
    Some(rest.split_off(..len)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 127)))
}

fn write_number(mut number: u64, out: &mut Vec<u8>) {
    while number > 127 {
        out.push(number as u8 | 128);
        number >>= 7;
    }
    out.push(number as u8);
}

fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_number(bytes.len() as u64, out);
    out.extend(bytes);
}
