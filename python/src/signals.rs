//! Lets Ctrl-C end a wait.
//!
//! Python runs signal handlers on its main thread only. During a backward pass on a GPU that thread
//! is blocked, while autograd's own waits here. Such a thread becomes its delegate: it captures the signal
//! and raises `KeyboardInterrupt`, which then comes out of `backward()`.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{mem, ptr};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

/// Twice the number of delegate threads, plus one if a SIGINT has been captured for them.
static SIGINT_DELEGATES: AtomicUsize = AtomicUsize::new(0);
static PYTHON_HANDLER: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// During a call, whether this thread is a delegate.
    static IS_DELEGATE: Cell<Option<bool>> = const { Cell::new(None) };
    /// What a signal handler raised during this thread's call.
    static DEFERRED_EXCEPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `call`, and returns any exception that replaces its result.
pub fn run_interruptibly<T>(call: impl FnOnce() -> T) -> PyResult<T> {
    let outer_state = IS_DELEGATE.replace(Some(false));
    let call_result = call();
    let captured = if IS_DELEGATE.replace(outer_state) == Some(true) {
        SIGINT_DELEGATES.fetch_sub(2, SeqCst);
        take_captured_sigint()
    } else {
        Ok(())
    };
    DEFERRED_EXCEPTION
        .take()
        .map_or(captured, Err)
        .map(|()| call_result)
}

/// Makes this thread's current call raise `exception`.
pub fn defer_exception(exception: PyErr) {
    DEFERRED_EXCEPTION.set(Some(exception));
}

/// Runs Python's signal handlers or polls as their delegate, and returns whether that has raised.
pub fn is_interrupted() -> bool {
    let check = |py: Python<'_>| {
        take_pending_exception(py)?;
        py.check_signals()?;
        poll_as_delegate(py)
    };
    let exception = Python::try_attach(check).and_then(Result::err);
    exception.map(defer_exception).is_some()
}

/// Returns what a signal handler raised during a call to `logging`, which pyo3-log leaves pending.
pub fn take_pending_exception(py: Python<'_>) -> PyResult<()> {
    PyErr::take(py).map_or(Ok(()), Err)
}

fn take_captured_sigint() -> PyResult<()> {
    match SIGINT_DELEGATES.fetch_and(!1, SeqCst) & 1 {
        0 => Ok(()),
        _ => Err(PyKeyboardInterrupt::new_err(())),
    }
}

fn poll_as_delegate(py: Python<'_>) -> PyResult<()> {
    let needs_delegate = || {
        py.import("halfwire._interrupts")?
            .call_method0("is_sigint_delegate")
    };
    match IS_DELEGATE.get() {
        Some(true) => return take_captured_sigint(),
        Some(false) if needs_delegate()?.is_truthy()? => {
            install_sigint_handler();
            IS_DELEGATE.set(Some(true));
            SIGINT_DELEGATES.fetch_add(2, SeqCst);
        }
        _ => {}
    }
    Ok(())
}

/// Puts `capture_sigint` before Python's handler, where `signal.signal` may since have removed it. The signal
/// crates cannot hold a signal back, and would make Python's own blocking calls restart.
fn install_sigint_handler() {
    extern "C" fn capture_sigint(number: c_int) {
        let captured =
            SIGINT_DELEGATES.try_update(SeqCst, SeqCst, |state| (state >= 2).then_some(state | 1));
        if captured.is_err() {
            let python_handler = PYTHON_HANDLER.load(SeqCst);
            // SAFETY: this was stored from a plain handler, before `capture_sigint` replaced it.
            unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(python_handler)(number) };
        }
    }
    // SAFETY: `capture_sigint` is safe in a signal handler, and the GIL excludes `signal.signal`.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        let handler = action.sa_sigaction;
        let python_handler = PYTHON_HANDLER.load(SeqCst);
        // Another library's handler, put there since, may be calling `capture_sigint` itself.
        if action.sa_flags & libc::SA_SIGINFO == 0
            && ![libc::SIG_DFL, libc::SIG_IGN].contains(&handler)
            && [0, handler].contains(&python_handler)
        {
            PYTHON_HANDLER.store(handler, SeqCst);
            action.sa_sigaction = capture_sigint as *const () as usize;
            libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
        }
    }
}
