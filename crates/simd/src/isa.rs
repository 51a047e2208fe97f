//! The instruction set that kernels use, chosen once at run time.

use std::sync::OnceLock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    Portable,
    Avx2,
    Avx512,
}

impl Isa {
    const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// Those that this processor runs, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_available())
    }

    fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            match self {
                Self::Portable => true,
                Self::Avx2 => avx2,
                Self::Avx512 => avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            self == Self::Portable
        }
    }

    /// The one that `PELTON_ISA` names, or else the best. The error says why the variable cannot be followed.
    pub fn requested() -> Result<Self, String> {
        let Some(name) = std::env::var_os("PELTON_ISA").filter(|name| !name.is_empty()) else {
            return Ok(Self::available().max().unwrap_or(Self::Portable));
        };
        Self::available().find(|isa| name.eq_ignore_ascii_case(isa.name())).ok_or_else(|| {
            let names: Vec<_> = Self::available().map(Self::name).collect();
            format!("PELTON_ISA is {name:?}, but this processor runs only: {}", names.join(", "))
        })
    }

    /// The one in use. The CPU provider refuses to start if [`Isa::requested`] fails.
    #[inline]
    pub fn current() -> Self {
        static CURRENT: OnceLock<Isa> = OnceLock::new();
        *CURRENT.get_or_init(|| Self::requested().unwrap_or(Self::Portable))
    }
}
