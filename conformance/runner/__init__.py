"""Running the suite on a backend that lives in other processes."""
