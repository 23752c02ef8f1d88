//! LLVM's MemProf file formats and hashes.
