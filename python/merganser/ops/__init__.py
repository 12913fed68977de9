"""One module for each operator: its spec and its public function, free of any framework."""
