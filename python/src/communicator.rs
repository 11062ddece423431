//! `Communicator`.

// The signatures are Python's.
#![allow(clippy::too_many_arguments)]

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use halfwire::{GpuOperation, Operation, Reduce};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arrays::{ArrayOwner, BorrowedArrays};
use crate::errors::{run_without_gil, to_exception, to_non_negative};
use crate::formats::CompressionArgument;
use crate::group::{Group, OpenGroups, Transfers};
use crate::report::Report;
use crate::work::{InFlight, Work};

type Any<'py> = Bound<'py, PyAny>;

/// The tensor bytes that one rank has sent.
#[pyclass(frozen, get_all, eq, module = "halfwire")]
#[derive(PartialEq)]
pub struct Stats {
    /// Bytes handed to the transport.
    wire_bytes: u64,
    /// Bytes that the same messages would have taken uncompressed.
    raw_bytes: u64,
}

#[pymethods]
impl Stats {
    fn __repr__(&self) -> String {
        format!(
            "Stats(wire_bytes={}, raw_bytes={})",
            self.wire_bytes, self.raw_bytes
        )
    }
}

/// One rank's end of a group of ranks. `halfwire.init` makes one.
#[pyclass(frozen, weakref, module = "halfwire")]
pub struct Communicator {
    comm: ManuallyDrop<halfwire::Communicator>,
    in_flight: Arc<InFlight>,
    pub groups: OpenGroups,
}

impl From<halfwire::Communicator> for Communicator {
    fn from(comm: halfwire::Communicator) -> Self {
        Self {
            comm: ManuallyDrop::new(comm),
            in_flight: Arc::default(),
            groups: OpenGroups::default(),
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: `self.comm` is not used after this statement.
        let comm = unsafe { ManuallyDrop::take(&mut self.comm) };
        // Closing waits for the worker, which may need the GIL.
        Python::attach(|py| py.detach(|| drop(comm)));
    }
}

fn parse_reduce(op: &str, scale: f64) -> PyResult<Reduce> {
    Ok(op.parse::<Reduce>().map_err(to_exception)?.scale(scale))
}

impl Communicator {
    /// Runs an operation and returns `result`, or starts it and returns its Work.
    pub fn submit(
        &self,
        py: Python<'_>,
        operation: impl FnOnce() -> halfwire::Result<Operation<'static>> + Send,
        owners: Vec<ArrayOwner>,
        result: Py<PyAny>,
        async_op: bool,
    ) -> PyResult<Py<PyAny>> {
        self.check_not_in_group()?;
        if !async_op {
            let call_result = run_without_gil(py, || self.comm.run(operation()?));
            self.in_flight.release_completed();
            return call_result.map(|()| result);
        }
        self.in_flight.release_completed();
        // SAFETY: the arrays are kept until the work has ended, whatever is raised meanwhile.
        let work = run_without_gil(py, || unsafe {
            let work = self.comm.start(operation()?)?;
            self.in_flight.retain_arrays(work.clone(), owners);
            Ok(work)
        })?;
        Ok(Py::new(
            py,
            Work {
                work,
                result,
                in_flight: self.in_flight.clone(),
            },
        )?
        .into_any())
    }

    fn check_not_in_group(&self) -> PyResult<()> {
        if self.groups.is_open() {
            return Err(PyValueError::new_err(
                "a group holds only send and recv: make this call outside it",
            ));
        }
        Ok(())
    }

    fn submit_transfer(
        &self,
        tensors: &Any<'_>,
        async_op: bool,
        add: impl FnOnce(
            &mut halfwire::Group<'static>,
            Vec<halfwire::Tensor<'static>>,
        ) -> halfwire::Result<()>,
    ) -> PyResult<Py<PyAny>> {
        let py = tensors.py();
        if async_op && self.groups.is_open() {
            return Err(PyValueError::new_err(
                "a group is posted as a whole: give async_op=True to group() instead",
            ));
        }
        let BorrowedArrays {
            tensors, owners, ..
        } = BorrowedArrays::borrow_all(tensors)?;
        let mut group = halfwire::Group::default();
        add(&mut group, tensors).map_err(to_exception)?;
        match self.groups.append_to_innermost(Transfers { group, owners }) {
            Some(Transfers { group, owners }) => {
                self.submit(py, || Operation::group(group), owners, py.None(), async_op)
            }
            None => Ok(py.None()),
        }
    }
}

#[pymethods]
impl Communicator {
    /// This rank's number.
    #[getter]
    fn rank(&self) -> usize {
        self.comm.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.comm.size()
    }

    /// This rank's number among those on its host.
    #[getter]
    fn local_rank(&self) -> usize {
        self.comm.local_rank()
    }

    /// The host transport: "mpi", "torch" or "threads".
    #[getter]
    fn backend(&self) -> &str {
        self.comm.backend()
    }

    /// The seconds that any one wait for other ranks may last.
    #[getter]
    fn timeout(&self) -> f64 {
        self.comm.timeout().as_secs_f64()
    }

    #[getter]
    fn closed(&self) -> bool {
        self.comm.is_closed()
    }

    /// The first failure's message. A failed communicator raises it in every later call.
    #[getter]
    fn failure(&self) -> Option<String> {
        self.comm.failure().map(|error| error.to_string())
    }

    /// The seed of int4's stochastic rounding. It advances with each collective that compresses.
    #[getter]
    fn rounding_counter(&self) -> u64 {
        self.comm.rounding_counter()
    }

    #[setter]
    fn set_rounding_counter(&self, py: Python<'_>, counter: i128) -> PyResult<()> {
        let to_range_error = |_| {
            PyValueError::new_err(format!(
                "rounding_counter must be from 0 to 2**64 - 1, not {counter}"
            ))
        };
        let counter = counter.try_into().map_err(to_range_error)?;
        run_without_gil(py, || self.comm.set_rounding_counter(counter))
    }

    /// Returns `rounding_counter` and advances it. Calls take the result as `_seed`.
    fn _take_seed(&self, py: Python<'_>) -> PyResult<u64> {
        run_without_gil(py, || self.comm.take_seed())
    }

    /// By operation, the route of GPU tensors ("nccl", "mpi", "host", "undecided") and why.
    fn gpu_routes(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, (String, String)>> {
        let describe_route = |operation: GpuOperation| {
            let (route, reason) = self.comm.gpu_route(operation)?;
            let route = route.map_or("undecided".into(), |route| route.to_string().to_lowercase());
            Ok((operation.name(), (route, reason)))
        };
        run_without_gil(py, || {
            GpuOperation::ALL.into_iter().map(describe_route).collect()
        })
    }

    /// Does now, on every rank, the set-up that the first GPU collective would do.
    fn connect_gpu(&self, py: Python<'_>, device: i64) -> PyResult<()> {
        let device = to_non_negative("device", device)?;
        run_without_gil(py, || self.comm.connect_gpu(device))
    }

    /// Replaces each tensor with its mean or sum over the ranks, times `scale`.
    #[pyo3(signature = (tensors, compression = CompressionArgument::NONE, op = "mean", accumulate = "auto", scale = 1.0, *, tag = "", async_op = false, _seed = None))]
    fn all_reduce(
        &self,
        tensors: &Any<'_>,
        compression: CompressionArgument,
        op: &str,
        accumulate: &str,
        scale: f64,
        tag: &str,
        async_op: bool,
        _seed: Option<u64>,
    ) -> PyResult<Py<PyAny>> {
        let py = tensors.py();
        let reduce = parse_reduce(op, scale)?
            .accumulate(accumulate.parse().map_err(to_exception)?)
            .tag(tag);
        let BorrowedArrays {
            tensors, owners, ..
        } = BorrowedArrays::borrow_all(tensors)?;
        self.submit(
            py,
            || Ok(Operation::all_reduce(tensors, compression.formats(), reduce)?.with_seed(_seed)),
            owners,
            py.None(),
            async_op,
        )
    }

    /// Returns this rank's rows of the mean or sum, split as `numpy.array_split` does.
    #[pyo3(signature = (tensor, compression = CompressionArgument::NONE, op = "mean", scale = 1.0, *, out = None, async_op = false))]
    fn reduce_scatter<'py>(
        &self,
        tensor: &Any<'py>,
        compression: CompressionArgument,
        op: &str,
        scale: f64,
        out: Option<Any<'py>>,
        async_op: bool,
    ) -> PyResult<Py<PyAny>> {
        let py = tensor.py();
        let reduce = parse_reduce(op, scale)?;
        let (input, mut borrowed) = BorrowedArrays::borrow_one(tensor)?;
        let rows = self
            .comm
            .shard(borrowed.shape.first().copied().unwrap_or(1))
            .len();
        let out = out.map_or_else(|| borrowed.allocate_like(py, rows), Ok)?;
        let (output, BorrowedArrays { owners, .. }) = BorrowedArrays::borrow_one(&out)?;
        borrowed.owners.extend(owners);
        let operation = || Operation::reduce_scatter(input, output, compression.formats(), reduce);
        self.submit(py, operation, borrowed.owners, out.unbind(), async_op)
    }

    /// One blocking `reduce_scatter` of each of `inputs` to its tensor of `outputs`.
    #[pyo3(signature = (inputs, outputs, compression, op = "mean", scale = 1.0, *, tag = ""))]
    fn _reduce_scatter_into(
        &self,
        inputs: &Any<'_>,
        outputs: &Any<'_>,
        compression: CompressionArgument,
        op: &str,
        scale: f64,
        tag: &str,
    ) -> PyResult<Py<PyAny>> {
        let py = inputs.py();
        let reduce = parse_reduce(op, scale)?.tag(tag);
        let mut inputs = BorrowedArrays::borrow_all(inputs)?;
        let outputs = BorrowedArrays::borrow_all(outputs)?;
        inputs.owners.extend(outputs.owners);
        let operation = || {
            Operation::reduce_scatter_all(
                inputs.tensors,
                outputs.tensors,
                compression.formats(),
                reduce,
            )
        };
        self.submit(py, operation, inputs.owners, py.None(), false)
    }

    /// Returns all ranks' rows. It first waits for the ranks' row counts, unless `rows` gives them.
    #[pyo3(signature = (tensor, compression = CompressionArgument::NONE, *, rows = None, async_op = false, _seed = None))]
    fn all_gather(
        &self,
        tensor: &Any<'_>,
        compression: CompressionArgument,
        rows: Option<Vec<i64>>,
        async_op: bool,
        _seed: Option<u64>,
    ) -> PyResult<Py<PyAny>> {
        let py = tensor.py();
        self.check_not_in_group()?;
        let (input, mut borrowed) = BorrowedArrays::borrow_one(tensor)?;
        let rows: Vec<_> = match rows {
            Some(rows) => rows
                .into_iter()
                .map(|count| to_non_negative("a row count", count))
                .collect::<PyResult<_>>()?,
            None => run_without_gil(py, || self.comm.row_counts(&input))?,
        };
        let out = borrowed.allocate_like(
            py,
            rows.iter()
                .fold(0, |total, &count| count.saturating_add(total)),
        )?;
        let (output, BorrowedArrays { owners, .. }) = BorrowedArrays::borrow_one(&out)?;
        borrowed.owners.extend(owners);
        let operation = || {
            Ok(
                Operation::all_gather(input, output, &rows, compression.formats())?
                    .with_seed(_seed),
            )
        };
        self.submit(py, operation, borrowed.owners, out.unbind(), async_op)
    }

    /// Replaces each tensor with the one of rank `root`.
    #[pyo3(signature = (tensors, root = 0, compression = CompressionArgument::NONE, *, async_op = false))]
    fn broadcast(
        &self,
        tensors: &Any<'_>,
        root: i64,
        compression: CompressionArgument,
        async_op: bool,
    ) -> PyResult<Py<PyAny>> {
        let py = tensors.py();
        let root = to_non_negative("root", root)?;
        let BorrowedArrays {
            tensors, owners, ..
        } = BorrowedArrays::borrow_all(tensors)?;
        self.submit(
            py,
            || Operation::broadcast(tensors, root, compression.formats()),
            owners,
            py.None(),
            async_op,
        )
    }

    /// Sends tensors to rank `to`.
    #[pyo3(signature = (tensors, to, compression = CompressionArgument::NONE, *, async_op = false))]
    fn send(
        &self,
        tensors: &Any<'_>,
        to: i64,
        compression: CompressionArgument,
        async_op: bool,
    ) -> PyResult<Py<PyAny>> {
        let to = to_non_negative("the peer's rank", to)?;
        self.submit_transfer(tensors, async_op, |group, tensors| {
            group.send(tensors, to, compression.formats())
        })
    }

    /// Fills tensors from rank `source`, which must send them in the same formats.
    #[pyo3(signature = (tensors, source, compression = CompressionArgument::NONE, *, async_op = false))]
    fn recv(
        &self,
        tensors: &Any<'_>,
        source: i64,
        compression: CompressionArgument,
        async_op: bool,
    ) -> PyResult<Py<PyAny>> {
        let source = to_non_negative("the peer's rank", source)?;
        self.submit_transfer(tensors, async_op, |group, tensors| {
            group.recv(tensors, source, compression.formats())
        })
    }

    /// A `with` block whose sends and receives are posted together, so that they cannot deadlock.
    #[pyo3(signature = (*, async_op = false))]
    fn group(this: Py<Self>, async_op: bool) -> Group {
        Group {
            comm: this,
            async_op,
            posted: Default::default(),
        }
    }

    /// Waits for this rank's earlier operations, and then for every rank to get here.
    #[pyo3(signature = (*, async_op = false))]
    fn barrier(&self, py: Python<'_>, async_op: bool) -> PyResult<Py<PyAny>> {
        self.submit(
            py,
            || Ok(Operation::barrier()),
            Vec::new(),
            py.None(),
            async_op,
        )
    }

    /// A collective: what each format would do to these unreduced tensors, over all ranks.
    #[pyo3(signature = (tensors, compression = CompressionArgument::FP16))]
    fn measure(&self, tensors: &Any<'_>, compression: CompressionArgument) -> PyResult<Report> {
        let py = tensors.py();
        self.check_not_in_group()?;
        let BorrowedArrays {
            tensors,
            owners: _owners,
            ..
        } = BorrowedArrays::borrow_all(tensors)?;
        run_without_gil(py, || self.comm.measure(tensors, compression.formats())).map(Report)
    }

    /// Blocks until all of this rank's operations have ended; raises the first failure.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let call_result = run_without_gil(py, || self.comm.wait());
        self.in_flight.release_completed();
        call_result
    }

    /// The bytes that this rank has sent.
    fn stats(&self) -> Stats {
        let halfwire::Stats {
            wire_bytes,
            raw_bytes,
            ..
        } = self.comm.stats();
        Stats {
            wire_bytes,
            raw_bytes,
        }
    }

    /// Fails the communicator from this rank, as a failed operation would.
    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        run_without_gil(py, || {
            self.comm.abort(reason);
            Ok(())
        })
    }

    /// Waits for this rank's operations and frees everything. Raises a failure not yet raised.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let call_result = run_without_gil(py, || self.comm.close());
        self.in_flight.release_completed();
        call_result
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        exception_type: &Any<'_>,
        _value: &Any<'_>,
        _traceback: &Any<'_>,
    ) -> PyResult<()> {
        self.close(exception_type.py())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", *self.comm)
    }
}
