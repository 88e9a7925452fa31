//! The name and secret of a communicator that is about to exist.

use std::fmt;
use std::process::Command;
use std::str::FromStr;

use covey_sys as sys;

use crate::error::{check, refuse};
use crate::{Error, Result, machine};

/// Names a communicator that is about to exist, and holds its secret. Pass it to the ranks by any private means, as
/// bytes or as the hex digits that it displays and parses as.
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId([u8; UniqueId::BYTES]);

impl UniqueId {
    /// Its size.
    pub const BYTES: usize = sys::COVEY_UNIQUE_ID_BYTES;

    /// An id for ranks on any hosts. This process listens for them until all have joined.
    pub fn new() -> Result<Self> {
        // SAFETY: `make` passes a valid pointer.
        Self::make(|id| unsafe { sys::covey_unique_id_create(id) })
    }

    /// An id for ranks on this host. It opens no port.
    pub fn local() -> Result<Self> {
        // SAFETY: `make` passes a valid pointer.
        Self::make(|id| unsafe { sys::covey_unique_id_create_local(id) })
    }

    fn make(create: impl FnOnce(&mut sys::covey_unique_id) -> sys::covey_status) -> Result<Self> {
        machine::prepare();
        let mut id = sys::covey_unique_id { bytes: [0; Self::BYTES] };
        check(create(&mut id)).map(|()| Self(id.bytes))
    }

    /// The id that has these bytes.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }

    /// Its bytes, which C and Python take too.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0
    }

    /// Makes `command` start one of `size` ranks, as `covey run` would. Its program, in any language, joins with `init`.
    ///
    /// Every rank must be started so, since `init` does not meet `create`. A parent that is itself a rank gives its
    /// children the id's text, and all call [`create`](crate::Communicator::create).
    pub fn configure<'c>(&self, command: &'c mut Command, rank: usize, size: usize) -> &'c mut Command {
        command.env("COVEY_ID", self.to_string()).env("COVEY_RANK", rank.to_string());
        command.env("COVEY_SIZE", size.to_string())
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(formatter, "{byte:02x}"))
    }
}

/// It leaves the secret out.
impl fmt::Debug for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("UniqueId").finish_non_exhaustive()
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<u32>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let Some(digits) = digits.filter(|digits| digits.len() == 2 * Self::BYTES) else {
            refuse!(Argument, "a unique id is {} hex digits; pass the text that it displays as", 2 * Self::BYTES);
        };
        Ok(Self(std::array::from_fn(|index| (16 * digits[2 * index] + digits[2 * index + 1]) as u8)))
    }
}
