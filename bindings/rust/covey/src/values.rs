//! Collectives of values whose size the other ranks do not know. They use host memory, and block.

use crate::{Communicator, Element, Result, element};

impl Communicator {
    /// Collective. Given how much this rank sends to each, returns how much each sends to this one, or the other way
    /// round, for [`all_to_all_uneven`](Self::all_to_all_uneven).
    pub fn exchange_counts(&self, counts: &[usize]) -> Result<Vec<usize>> {
        if counts.len() != self.size() {
            let (given, size) = (counts.len(), self.size());
            crate::error::refuse!(
                Argument,
                "exchange_counts: there are {given} counts; pass one for each of the {size} ranks"
            );
        }
        let mut theirs = vec![0; self.size()];
        self.all_to_all(counts, &mut theirs)?;
        Ok(theirs)
    }

    /// Collective. Gives every rank a copy of the root's elements, of any length. The others' are not used.
    ///
    /// ```
    /// let texts = covey::spawn(2, |comm| comm.broadcast_vec(["hello", ""][comm.rank()].as_bytes(), 0))?;
    /// assert_eq!(texts, [b"hello"; 2]);
    /// # Ok::<(), covey::Error>(())
    /// ```
    pub fn broadcast_vec<T: Element>(&self, elements: &[T], root: usize) -> Result<Vec<T>> {
        let mut len = elements.len();
        self.broadcast(&mut len, root)?;
        let mut copy = self.room_for(len)?;
        self.broadcast_into(elements, &mut copy, root)?;
        Ok(copy)
    }

    /// Collective. Gives every rank a copy of each rank's elements, of any lengths.
    pub fn all_gather_vec<T: Element>(&self, elements: &[T]) -> Result<Vec<Vec<T>>> {
        let mut counts = vec![0; self.size()];
        self.all_gather(&elements.len(), &mut counts)?;
        let mut all = self.room_for(counts.iter().fold(0, |total: usize, &count| total.saturating_add(count)))?;
        self.all_gather_uneven(elements, &mut all, &counts)?;
        let mut rest = &all[..];
        Ok(counts.iter().map(|&count| rest.split_off(..count).unwrap_or_default().to_vec()).collect())
    }

    /// The peers are about to make the next call, so a rank that cannot must tell them.
    fn room_for<T: Element>(&self, count: usize) -> Result<Vec<T>> {
        element::zeros(count).inspect_err(|error| self.abandon(error))
    }
}

#[cfg(feature = "serde")]
mod objects {
    use serde::Serialize;
    use serde::de::DeserializeOwned;

    use crate::error::refuse;
    use crate::{Communicator, Result};

    fn encode(name: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match ciborium::into_writer(value, &mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) => refuse!(Argument, "{name}: the value cannot be serialised: {error}"),
        }
    }

    fn decode<V: DeserializeOwned>(name: &str, rank: usize, bytes: &[u8]) -> Result<V> {
        match ciborium::from_reader(bytes) {
            Ok(value) => Ok(value),
            Err(error) => {
                let wanted = std::any::type_name::<V>();
                refuse!(Argument, "{name}: rank {rank}'s value is no {wanted}: {error}; pass one type on all ranks")
            }
        }
    }

    /// With the feature `serde`. Values travel as CBOR.
    impl Communicator {
        /// Collective. Gives every rank the root's value. The others may pass `None`.
        pub fn broadcast_object<V: Serialize + DeserializeOwned>(&self, value: Option<&V>, root: usize) -> Result<V> {
            let bytes = match value {
                _ if root != self.rank() => Vec::new(),
                Some(value) => encode("broadcast_object", value)?,
                None => refuse!(Argument, "broadcast_object: rank {root} is the root, so it must pass a value"),
            };
            decode("broadcast_object", root, &self.broadcast_vec(&bytes, root)?)
        }

        /// Collective. Gives every rank each rank's value.
        pub fn all_gather_object<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
            let all = self.all_gather_vec(&encode("all_gather_object", value)?)?;
            all.iter().enumerate().map(|(rank, bytes)| decode("all_gather_object", rank, bytes)).collect()
        }
    }
}
