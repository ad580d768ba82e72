"""Drop-in replacements for Horovod, mpi_collectives, zmq_ops and nvda-zmq-op."""
