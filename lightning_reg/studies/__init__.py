"""Many runs that answer one question: what helps, how much to use, and where the error comes from."""
