// Annotations for Clang's thread-safety analysis (-Wthread-safety), which checks at compile time
// that a lock is held where it must be. They are empty for other compilers.
// See https://clang.llvm.org/docs/ThreadSafetyAnalysis.html.
#pragma once

#ifdef __clang__
#define TIFFIN_THREAD_ANNOTATION(attribute) __attribute__((attribute))
#else
#define TIFFIN_THREAD_ANNOTATION(attribute)
#endif

#define TIFFIN_CAPABILITY(kind) TIFFIN_THREAD_ANNOTATION(capability(kind))
#define TIFFIN_SCOPED_CAPABILITY TIFFIN_THREAD_ANNOTATION(scoped_lockable)
#define TIFFIN_GUARDED_BY(mutex) TIFFIN_THREAD_ANNOTATION(guarded_by(mutex))
#define TIFFIN_PT_GUARDED_BY(mutex) TIFFIN_THREAD_ANNOTATION(pt_guarded_by(mutex))
#define TIFFIN_REQUIRES(...) TIFFIN_THREAD_ANNOTATION(requires_capability(__VA_ARGS__))
#define TIFFIN_ACQUIRE(...) TIFFIN_THREAD_ANNOTATION(acquire_capability(__VA_ARGS__))
#define TIFFIN_RELEASE(...) TIFFIN_THREAD_ANNOTATION(release_capability(__VA_ARGS__))
#define TIFFIN_ASSERT_CAPABILITY(...) TIFFIN_THREAD_ANNOTATION(assert_capability(__VA_ARGS__))
