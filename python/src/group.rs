//! `comm.group()`, which collects sends and receives until its block ends.

use std::collections::HashMap;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use halfwire::Operation;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arrays::ArrayOwner;
use crate::communicator::Communicator;
use crate::lock;
use crate::work::Work;

#[derive(Default)]
pub struct Transfers {
    pub group: halfwire::Group<'static>,
    pub owners: Vec<ArrayOwner>,
}

/// Each thread's open groups, innermost last.
#[derive(Default)]
pub struct OpenGroups(Mutex<HashMap<ThreadId, Vec<Transfers>>>);

impl OpenGroups {
    pub fn is_open(&self) -> bool {
        let open = lock(&self.0);
        !open.is_empty() && open.contains_key(&thread::current().id())
    }

    /// Adds `transfers` to the innermost open group, or gives them back if there is none.
    pub fn append_to_innermost(&self, transfers: Transfers) -> Option<Transfers> {
        let mut open = lock(&self.0);
        let Some(outer) = open
            .get_mut(&thread::current().id())
            .and_then(|groups| groups.last_mut())
        else {
            return Some(transfers);
        };
        outer.group.append(transfers.group);
        outer.owners.extend(transfers.owners);
        None
    }

    fn open(&self) {
        lock(&self.0)
            .entry(thread::current().id())
            .or_default()
            .push(Transfers::default());
    }

    fn close(&self) -> Option<Transfers> {
        let mut open = lock(&self.0);
        let thread = thread::current().id();
        let groups = open.get_mut(&thread)?;
        let innermost = groups.pop();
        if groups.is_empty() {
            open.remove(&thread);
        }
        innermost
    }
}

/// Posts the sends and receives of its `with` block together, when the block ends.
#[pyclass(frozen, module = "halfwire")]
pub struct Group {
    pub comm: Py<Communicator>,
    pub async_op: bool,
    /// Once posted: the Work, or None if the group was blocking.
    pub posted: Mutex<Option<Py<PyAny>>>,
}

#[pymethods]
impl Group {
    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this.get().comm.get().groups.open();
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        exception_type: &Bound<'_, PyAny>,
        _value: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let comm = self.comm.get();
        // After an exception nothing is posted. An inner group is posted with the outermost.
        let transfers = comm.groups.close().filter(|_| exception_type.is_none());
        if let Some(Transfers { group, owners }) =
            transfers.and_then(|transfers| comm.groups.append_to_innermost(transfers))
        {
            let posted = comm.submit(
                py,
                || Operation::group(group),
                owners,
                py.None(),
                self.async_op,
            )?;
            let _earlier = lock(&self.posted).replace(posted);
        }
        Ok(())
    }

    /// After the block of an `async_op=True` group, waits for its transfers.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let posted = lock(&self.posted)
            .as_ref()
            .map(|posted| posted.clone_ref(py));
        let message = "a group can be waited for only after its block, and only the outermost";
        match posted
            .ok_or_else(|| PyValueError::new_err(message))?
            .cast_bound::<Work>(py)
        {
            Ok(work) => work.get().wait(py).map(drop),
            Err(_) => Ok(()),
        }
    }
}
