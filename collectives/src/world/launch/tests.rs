use std::time::Duration;

use super::*;

/// From "NAME=VALUE NAME=VALUE".
fn launch(variables: &str) -> Result<Launch> {
    let settings = Settings::from_variables(variables.split(' ').filter_map(|it| it.split_once('=')))?;
    Launch::find(&settings, &Deadline::new(Duration::ZERO))
}

const CLUSTER: &str = r#"TF_CONFIG={"cluster":{"worker":["w0:1","[::1]:2"],"chief":["c:3"],"ps":["p:4"]}"#;
const ONE_WORKER: &str = r#"TF_CONFIG={"cluster":{"worker":[":0"]},"task":{"type":"worker","index":0}}"#;
const SRUN: &str = "SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=r[1-2]-n[03-08,11],x";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2";
const POD: &str = "RANK=2 WORLD_SIZE=6 MASTER_ADDR=m MASTER_PORT=29500";

#[test]
fn each_launcher_gives_rank_size_and_first_host() {
    let sparse = r#"TF_CONFIG={"cluster":{"worker":{"10":"b:1","2":"a:1"}},"trial":7,"rpc_layer":null"#;
    for (variables, rank, size, host) in [
        ("TF_CONFIG={}", 0, 1, LOOPBACK),
        (&format!(r#"{CLUSTER},"task":{{"type":"worker","index":"1"}}}} {SRUN}"#), 2, 3, "c"),
        (&format!(r#"{CLUSTER},"task":{{"type":"evaluator"}}}} {SRUN}"#), 0, 1, LOOPBACK),
        (&format!(r#"{sparse},"task":{{"type":"worker","index":10.0,"cloud":"x"}}}}"#), 1, 2, "a"),
        (&format!("{ONE_WORKER} {SRUN} TFWIRE_LAUNCHER_PID=7"), 0, 1, "localhost"),
        (&format!("{ONE_WORKER} {SRUN} TFWIRE_LAUNCHER=Slurm"), 1, 4, "r1-n03"),
        (&format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2 {POD}"), 1, 2, LOOPBACK),
        (&format!("{MPIRUN} OMPI_MCA_orte_hnp_uri=9.0;tcp://a,b:1"), 1, 2, "a"),
        ("PMI_RANK=3 PMI_SIZE=8 MPI_LOCALNRANKS=4 TFWIRE_COORDINATOR=head", 3, 8, "head"),
        (&format!("{SRUN} PMI_RANK=1 PMI_SIZE=4"), 1, 4, "r1-n03"),
        (&format!("{SRUN} PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=6"), 5, 6, LOOPBACK),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=a,b[1-2]", 0, 2, "a"),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=n[1-4]", 0, 1, LOOPBACK),
        (POD, 2, 6, "m"),
        (&format!("{POD} TORCHELASTIC_RUN_ID=x {SRUN}"), 2, 6, "m"),
        (&format!("{POD} TORCHELASTIC_RUN_ID=x LOCAL_WORLD_SIZE=6"), 2, 6, LOOPBACK),
        ("HOROVOD_RANK=1 HOROVOD_SIZE=2 HOROVOD_LOCAL_SIZE=2", 1, 2, LOOPBACK),
        ("RANK=captain LOCAL_RANK=0 WORLD_SIZE= PMIX_RANK=0 OMPI_MCA_ess=singleton", 0, 1, LOOPBACK),
        (&format!("{SRUN} TFWIRE_LAUNCHER=none"), 0, 1, LOOPBACK),
    ] {
        let found = launch(variables).unwrap_or_else(|error| panic!("{variables}: {error}"));
        assert_eq!((found.rank, found.size, &*found.rendezvous.0), (rank, size, host), "{variables}");
    }
}

#[test]
fn the_port_of_torchruns_own_store_is_left_to_it() {
    assert_eq!(launch(POD).unwrap().rendezvous.1, 29500);
    assert_ne!(launch(&format!("{POD} TORCHELASTIC_RUN_ID=x")).unwrap().rendezvous.1, 29500);
}

#[test]
fn what_is_wrong_is_named() {
    let task = r#""task":{"type":"worker","index":0}"#;
    for (variables, complaint) in [
        ("TF_CONFIG={", "TF_CONFIG: EOF"),
        (&format!("{CLUSTER}}}"), "no task"),
        (&format!(r#"{CLUSTER},"task":{{"type":"ps","index":0}}}}"#), "ps 0 is not among"),
        (&format!(r#"{CLUSTER},"task":{{"type":"worker","index":2}}}}"#), "worker 2 is not among"),
        (&format!(r#"{CLUSTER},"task":{{"type":"worker","id":1}}}}"#), r#"needs a "type" and an "index""#),
        (&format!(r#"{CLUSTER},"task":{{"type":"worker","index":-1}}}}"#), "-1 is not a task's index"),
        (&format!(r#"{CLUSTER},{task},"rpcLayer":"grpc+tcp"}}"#), r#"did you mean "rpc_layer""#),
        (&format!(r#"{CLUSTER},{task},"rpc_layer":"grcp+wire"}}"#), r#""grcp+wire" is no protocol"#),
        (&format!(r#"TF_CONFIG={{"clsuter":{{}},{task}}}"#), r#"did you mean "cluster""#),
        (&format!(r#"TF_CONFIG={{"cluster":{{"chief":["a:1"],"Workers":[]}},{task}}}"#), r#"mean "worker""#),
        (r#"TF_CONFIG={"hosts":{},"task":{"type":"worker","index":1}}"#, "but no cluster"),
        (&format!("{ONE_WORKER} {MPIRUN}"), "those of openmpi one of 2"),
        (&format!("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 {POD}"), "those of torchrun one of 6"),
        ("PMI_RANK=x PMI_SIZE=2", "PMI_RANK=x"),
        ("PMI_RANK=0", "PMI_SIZE is not"),
        ("PMI_RANK=2 PMI_SIZE=2", "rank 2 of 2"),
        ("PMI_RANK=0 PMI_SIZE=1000000000000", "the limit is 65536"),
        ("PMI_RANK=0 PMI_SIZE=2", "set TFWIRE_COORDINATOR"),
        ("HOROVOD_RANK=1 HOROVOD_SIZE=2", "set TFWIRE_COORDINATOR"),
        ("WORLD_SIZE=2", "WORLD_SIZE=2 shows a launcher"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1 shows a launcher"),
        ("PMIX_RANK=0", "TFWIRE_LAUNCHER=none"),
        ("TFWIRE_LAUNCHER=srun", "expected tf_config, horovodrun"),
        ("TFWIRE_LAUNCHER=slurm", "its variables are not set"),
    ] {
        let error = launch(variables).expect_err(variables);
        assert!(error.message.contains(complaint), "{variables}: {error}");
    }
}
