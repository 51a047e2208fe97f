//! Tables from which both the writer and the reader of a type follow.

/// Writes the fields in the given order.
#[macro_export]
macro_rules! encode_structs {
    ($($ty:ident { $($field:ident),+ })+) => {$(
        impl $crate::encoding::Encode for $ty {
            fn write(&self, out: &mut Vec<u8>) {
                let Self { $($field),+ } = self;
                $($field.write(out);)+
            }
        }

        impl $crate::encoding::Decode for $ty {
            fn read(reader: &mut $crate::encoding::Reader<'_>) -> $crate::Result<Self> {
                Ok(Self { $($field: reader.read()?),+ })
            }
        }
    )+};
}

/// Writes the name of the variant, and then its fields in the given order.
#[macro_export]
macro_rules! encode_enums {
    ($($ty:ident $what:literal {
        $($name:literal $variant:ident $(($only:ident))? $({ $($field:ident),+ })?,)+
    })+) => {$(
        impl $crate::encoding::Encode for $ty {
            fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $(($only))? $({ $($field),+ })? => {
                        $name.write(out);
                        $($only.write(out);)?
                        $($($field.write(out);)+)?
                    })+
                }
            }
        }

        impl $crate::encoding::Decode for $ty {
            fn read(reader: &mut $crate::encoding::Reader<'_>) -> $crate::Result<Self> {
                match reader.text()? {
                    $($name => {
                        $(let $only = reader.read()?;)?
                        Ok(Self::$variant $(($only))? $({ $($field: reader.read()?),+ })?)
                    })+
                    name => Err($crate::encoding::unknown($what, name)),
                }
            }
        }
    )+};
}
