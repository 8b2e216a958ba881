"""What every backend shares: checked arguments, the plan of a chain, errors and history."""
