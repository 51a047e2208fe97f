use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms of the exception that a user would catch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Value,
    DType,
    Index,
    Axis,
    Overflow,
    ZeroDivision,
    Memory,
    Unsupported,
    Runtime,
}

/// What asked for an operation: a line of the user's program, or a node of a model.
pub type Site = Arc<str>;

type HostError = Arc<dyn std::error::Error + Send + Sync>;

#[derive(Debug, Clone)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    site: Option<Site>,
    host: Option<HostError>,
    /// Shared by its clones and its echoes.
    is_seen: Arc<AtomicBool>,
}

impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), site: None, host: None, is_seen: Arc::default() }))
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The host language's own exception, if this error only carries one through Rust code.
    pub fn host(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.host.as_deref()
    }

    /// Whether the user has been told of it.
    pub fn is_seen(&self) -> bool {
        self.0.is_seen.load(Relaxed)
    }

    pub fn mark_seen(&self) {
        self.0.is_seen.store(true, Relaxed);
    }

    /// Makes it a consequence of `cause`, so that a user who has seen either has seen both.
    #[must_use]
    pub fn echoing(mut self, cause: &Self) -> Self {
        self.0.is_seen = cause.0.is_seen.clone();
        self
    }

    /// Whether seeing either counts for both.
    pub fn is_echo_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.is_seen, &other.0.is_seen)
    }

    /// Puts the name of the failing operation in front.
    #[must_use]
    pub fn within(mut self, operation: &str) -> Self {
        self.0.message = format!("{operation}: {}", self.0.message);
        self
    }

    /// The same, unless the name is there already.
    #[must_use]
    pub fn once_within(self, operation: &str) -> Self {
        let is_named = self.0.message.strip_prefix(operation).is_some_and(|rest| rest.starts_with(": "));
        if is_named { self } else { self.within(operation) }
    }

    #[must_use]
    pub fn called_at(mut self, site: Option<Site>) -> Self {
        self.0.site = self.0.site.take().or(site);
        self
    }
}

impl From<HostError> for Error {
    fn from(host: HostError) -> Self {
        let mut error = Self::new(ErrorKind::Runtime, "the host raised an exception");
        error.0.host = Some(host);
        error
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.site.iter().try_for_each(|site| write!(f, " (called at {site})"))
    }
}

impl std::error::Error for Error {}

/// An [`Error`] of the named [`ErrorKind`], with a formatted message.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns such an error.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}

/// Returns such an error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)+);
        }
    };
}
