//! What the environment says about the program that started the ranks.

use std::fmt;

use crate::config::environment::read_variable;
use crate::error::{Result, invalid};

/// The program that started this process.
#[derive(Clone, Copy, Debug)]
pub struct Launcher {
    /// `torchrun`, `mpirun` or `srun`.
    pub name: &'static str,
    /// It started at least this many ranks.
    pub ranks: usize,
    /// Whether it reports their number. If not, `ranks` follows from this process's rank.
    pub counted: bool,
}

/// Each launcher's variables for the rank and for the number of ranks.
///
/// Innermost first: srun often starts torchrun or mpirun. A Slurm step is known by its own task
/// count, because a plain batch script has SLURM_NTASKS too.
const RANK_AND_SIZE_VARIABLES: [(&str, &str, &str); 4] = [
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// MPI's launchers set one of these to the rank even where they report no number of ranks.
const RANK_ONLY_VARIABLES: [&str; 3] = ["PMI_RANK", "PMI_ID", "PMIX_RANK"];

impl Launcher {
    /// The launcher that the environment names.
    ///
    /// Fails if a variable holds no valid rank or rank count, or if the variables describe several
    /// ranks but are incomplete: this process would otherwise run as a job of one rank.
    pub fn find() -> Result<Option<Self>> {
        let mut incomplete_reason = None;
        let mut launcher = None;
        for (name, rank_variable, size_variable) in RANK_AND_SIZE_VARIABLES {
            let size = parse_variable(size_variable, "the number of ranks", 1)?;
            let rank = parse_variable(rank_variable, "a rank", 0)?;
            match (rank, size) {
                (Some(rank), Some(size)) if rank >= size => invalid!(
                    "{rank_variable} is {rank}, but must be from 0 to {}, as {size_variable} is {size}",
                    size - 1
                ),
                (Some(_), Some(ranks)) => {
                    launcher = Some(Self {
                        name,
                        ranks,
                        counted: true,
                    });
                    break;
                }
                (None, Some(size @ 2..)) => {
                    incomplete_reason.get_or_insert(format!(
                        "{size_variable} is {size}, but {rank_variable} is not set"
                    ));
                }
                // On its own, RANK may be any program's setting, such as the rank of a LoRA adapter.
                (Some(rank @ 1..), None)
                    if name == "torchrun" && read_variable("MASTER_ADDR").is_some() =>
                {
                    incomplete_reason.get_or_insert(format!(
                        "{rank_variable} is {rank}, but {size_variable} is not set"
                    ));
                }
                _ => {}
            }
        }
        if launcher.is_none() {
            launcher = Self::find_uncounted()?;
        }
        // Job scripts often export WORLD_SIZE, and leave the ranks to srun or mpirun.
        let is_single_rank = launcher.is_none_or(|found| found.counted && found.ranks == 1);
        if is_single_rank && let Some(reason) = incomplete_reason {
            invalid!("{reason}: set both on every rank, or neither to run as a single rank");
        }
        Ok(launcher)
    }

    fn find_uncounted() -> Result<Option<Self>> {
        for rank_variable in RANK_ONLY_VARIABLES {
            if let Some(rank) = parse_variable(rank_variable, "a rank", 0)? {
                return Ok(Some(Self {
                    name: "mpirun",
                    ranks: rank.saturating_add(1),
                    counted: false,
                }));
            }
        }
        Ok(None)
    }
}

/// Returns the value of the environment variable `name`, or `None` if it is not set.
fn parse_variable(name: &str, description: &str, minimum: usize) -> Result<Option<usize>> {
    let Some(text) = read_variable(name) else {
        return Ok(None);
    };
    match text.parse() {
        Ok(value) if value >= minimum => Ok(Some(value)),
        _ => invalid!(
            "{name} is {text:?}, but must be {description}: an integer of at least {minimum}"
        ),
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = if self.counted { "" } else { "at least " };
        write!(f, "{} started {bound}{} ranks", self.name, self.ranks)
    }
}
