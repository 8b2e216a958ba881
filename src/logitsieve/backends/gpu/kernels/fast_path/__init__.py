"""The second kernel, for the chains that most requests have.

They are penalties and biases, followed by top-k, top-p and min-p in any order or by typical, with
temperatures anywhere. What such cuts keep is a prefix of one order of the tokens, so the kernel
never marks a token as removed. It only moves the `Threshold` at which that prefix ends.

It may leave any row `UNDECIDED`, and the general kernel then takes it.
"""
