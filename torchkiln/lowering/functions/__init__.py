"""Mathematical functions as expressions of one f32 or f64 element. Kernels link to no math library."""
