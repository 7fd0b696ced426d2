"""One MoE layer timed beside its peers and the processor's ceilings. docs/performance.md has the method."""
