"""The native side of running a plan: thread pool, memory pool and launcher, all written in LLVM IR."""
