"""The ways to run a chain. `protocol.py` says what each must do, and `dispatch.py` picks one."""
