//! Asynchronous operations on borrowed tensors.

use std::cell::RefCell;

use super::{Communicator, Operation, Work};
use crate::error::Result;
use crate::tensor::Borrow;

/// Starts operations that run concurrently with the caller. See [`Communicator::scope`].
pub struct Scope<'comm, 'tensors> {
    comm: &'comm Communicator,
    started: RefCell<Vec<(Work, Vec<Borrow<'tensors>>)>>,
}

impl<'tensors> Scope<'_, 'tensors> {
    /// Starts `operation` after those started earlier. Its tensors stay borrowed until the scope
    /// ends.
    pub fn start(&self, mut operation: Operation<'tensors>) -> Result<Work> {
        let borrows = std::mem::take(&mut operation.borrows);
        // SAFETY: the scope waits for the work before the borrows end, even in a panic.
        let work = unsafe { self.comm.start(operation)? };
        self.started.borrow_mut().push((work.clone(), borrows));
        Ok(work)
    }

    fn wait_for_all(&mut self) -> Result<()> {
        // Every operation is waited for, even after an error.
        let mut result = Ok(());
        for (work, _borrows) in self.started.get_mut().drain(..) {
            result = result.and(work.wait());
        }
        result
    }
}

impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        let _ = self.wait_for_all();
    }
}

impl Communicator {
    /// Runs `body`, which may start operations, and then waits for all of them.
    ///
    /// ```
    /// # use halfwire::{Communicator, Compression, Config, Operation, Reduce};
    /// # let comm = Communicator::threads(1, &Config::default())?.remove(0);
    /// let (mut late, mut early) = (vec![1.0f32; 1000], vec![0.0f32; 1000]);
    /// comm.scope(|scope| {
    ///     scope.start(Operation::all_reduce([&mut late], Compression::Fp16, Reduce::MEAN)?)?;
    ///     early.fill(2.0); // The backward pass continues meanwhile.
    ///     scope.start(Operation::all_reduce([&mut early], Compression::Fp16, Reduce::MEAN)?)?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), halfwire::Error>(())
    /// ```
    pub fn scope<'tensors, T>(
        &self,
        body: impl FnOnce(&Scope<'_, 'tensors>) -> Result<T>,
    ) -> Result<T> {
        let mut scope = Scope {
            comm: self,
            started: RefCell::default(),
        };
        let value = body(&scope);
        let wait_result = scope.wait_for_all();
        value.and_then(|value| wait_result.map(|()| value))
    }
}
