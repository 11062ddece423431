//! Ranks that MPI starts.

use halfwire::mpi::traits::Communicator as _;
use halfwire::mpi::{self, Threading};

use super::*;

fn launch_job(hosts: &str) -> (bool, String) {
    let mut command = create_timeout_command();
    command
        .arg(env::var("MPIEXEC").unwrap_or("mpiexec".into()))
        .args(["-n", &hosts.len().to_string()]);
    for setting in [
        "OMPI_ALLOW_RUN_AS_ROOT",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
        "OMPI_MCA_rmaps_base_oversubscribe",
    ] {
        command.env(setting, "1");
    }
    let output = add_rank_arguments(command, hosts).output().unwrap();
    assert_ne!(output.status.code(), Some(124), "the job hung");
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    )
}

fn run_suite(layouts: &[&str], device: fn() -> TestDevice) {
    let Some(hosts) = read_rank_hosts() else {
        for (succeeded, output) in layouts.iter().map(|hosts| launch_job(hosts)) {
            assert!(succeeded && output.contains("1 passed"), "{output}");
        }
        return;
    };
    let threading = [Threading::Multiple, Threading::Single][hosts.len() % 2];
    let world = mpi::initialize_with_threading(threading)
        .map(|(universe, _)| (universe.world(), universe))
        .unwrap();
    let config = create_config().host(hosts[world.0.rank() as usize].to_string());
    suite::run_against_threads(
        &Communicator::from_mpi(&world.0, &config).unwrap(),
        &device(),
        &hosts,
    );
}

#[test]
fn mpi_ranks_match_threads_bitwise() {
    run_suite(&["0", "00", "01", "000", "012", "0011"], || TestDevice::CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tensors_fall_back_to_mpi() {
    run_suite(&["00"], TestDevice::gpu);
}

/// The watchdog detects the mismatch on a thread that may not call MPI.
#[test]
#[ignore = "needs a GPU"]
fn gpu_mismatches_are_explained_when_mpi_has_one_thread() {
    if read_rank_hosts().is_none() {
        for hosts in ["01", "01234"] {
            let (_, output) = launch_job(hosts);
            let passed = output.matches("all as expected").count();
            assert_eq!(passed, hosts.len(), "{output}");
        }
        return;
    }
    // SAFETY: the test harness's other thread only waits.
    unsafe {
        env::set_var("NCCL_HOSTID", std::process::id().to_string());
        env::set_var("NCCL_SOCKET_IFNAME", "lo");
    }
    let universe = mpi::initialize().unwrap();
    let config = create_config().gpu_operations(Route::Nccl);
    let connect = |config| Communicator::from_mpi(&universe.world(), &config).unwrap();
    run_mismatch_case(
        &connect(config.clone()),
        &TestDevice::gpu(),
        MISMATCH_CASES[0],
    );
    check_send_against_collective(&connect(config.timeout(SHORT_TIMEOUT)), false);
    report_success();
}

/// Reports success. Finalising then ends the job, once every rank has reached it.
fn report_success() {
    println!("all as expected");
    // The launcher drops output that is in flight when the job is aborted.
    thread::sleep(Duration::from_millis(300));
}

#[test]
fn a_panic_ends_the_job_once_the_others_have_finished() {
    if read_rank_hosts().is_none() {
        let (succeeded, output) = launch_job("00");
        return assert!(!succeeded && output.contains("all as expected"), "{output}");
    }
    let universe = mpi::initialize().unwrap();
    let comm = Communicator::from_mpi(&universe.world(), &create_config()).unwrap();
    assert_eq!(comm.rank(), 0, "this one panics");
    assert!(matches!(comm.barrier(), Err(Error::Peer(_))));
    thread::sleep(Duration::from_secs(2));
    report_success();
}

#[test]
fn mismatches_and_exits_are_errors_that_end_the_job() {
    if read_rank_hosts().is_none() {
        let (succeeded, output) = launch_job("000");
        assert!(
            !succeeded && output.matches("all as expected").count() == 3,
            "{output}"
        );
        return;
    }
    let universe = mpi::initialize().unwrap();
    let connect = || Communicator::from_mpi(&universe.world(), &create_config()).unwrap();
    MISMATCH_CASES
        .into_iter()
        .for_each(|case| run_mismatch_case(&connect(), &TestDevice::CPU, case));
    let comm = connect();
    assert!(comm.rank() == 1 || matches!(comm.barrier(), Err(Error::Peer(_))));
    drop(comm);
    report_success();
}
