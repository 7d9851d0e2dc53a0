"""This module has what generated code must know of each system, and so is part of the code generator's fingerprint.

Any system can compile for any other, which is how tests check those that they do not run on.

The native runtime reaches the system only through these functions, which each system defines in LLVM IR:

    system_reset_lock()               prepares the process's one lock and condition, at the start and after a fork
    system_lock(), system_unlock()    take and release the lock
    system_sleep()                    releases the lock, waits for the condition, and takes the lock again
    system_wake_all()                 signals the condition to all that wait
    system_yield()                    lets another thread have this core
    system_start_thread(code, value)  runs `code(value)` in a thread that is never joined, or does nothing if it cannot
    system_allocate(bytes, alignment) returns memory, or null
    system_free(memory)               takes back what `system_allocate` gave
    system_nanoseconds()              reads a clock that never goes back

No call is variadic or passes a C `long`, which are where the systems' conventions are least alike.
"""

from typing import NamedTuple


class Abi(NamedTuple):
    """An Abi is a system's calling convention, object format and C interface."""

    name: str  # This is the system's name in `sys.platform`, and in the names of targets in a registry.
    triple: str  # LLVM's triple has this after the architecture.
    architectures: tuple[str, ...]
    function_attributes: str  # Every generated function has these.
    system_functions: str


# Kernels keep only spilled registers on the stack, but many of them. Workers get what Linux usually gives a thread.
_STACK_BYTES = 8 << 20
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_LINUX_CLOCK_MONOTONIC = 1
_MACOS_CLOCK_UPTIME_RAW = 8  # There, CLOCK_MONOTONIC has only microseconds.
_STACK_SIZE_PARAM_IS_A_RESERVATION = 0x10000
_INFINITE = -1

# No pthread type that is used here has more than 64 bytes, on Linux or on macOS.
_PTHREADS = """
@mutex = internal global [128 x i8] zeroinitializer, align 128
@condition = internal global [128 x i8] zeroinitializer, align 128

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @sched_yield()
declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)

define internal void @system_reset_lock() #0 {
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @condition, ptr null)
  ret void
}
define internal void @system_lock() #0 {
  call i32 @pthread_mutex_lock(ptr @mutex)
  ret void
}
define internal void @system_unlock() #0 {
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret void
}
define internal void @system_sleep() #0 {
  call i32 @pthread_cond_wait(ptr @condition, ptr @mutex)
  ret void
}
define internal void @system_wake_all() #0 {
  call i32 @pthread_cond_broadcast(ptr @condition)
  ret void
}
define internal void @system_yield() #0 {
  call i32 @sched_yield()
  ret void
}
define internal ptr @aligned_or_null(i64 %bytes, i64 %alignment) #0 {
  %result = alloca ptr
  %status = call i32 @posix_memalign(ptr %result, i64 %alignment, i64 %bytes)
  %failed = icmp ne i32 %status, 0
  %memory = load ptr, ptr %result
  %memory_or_null = select i1 %failed, ptr null, ptr %memory
  ret ptr %memory_or_null
}
define internal void @system_free(ptr %memory) #0 {
  call void @free(ptr %memory)
  ret void
}
"""

_LINUX = f"""
declare i32 @madvise(ptr, i64, i32)
declare i32 @clock_gettime(i32, ptr)

define internal void @system_start_thread(ptr %code, ptr %value) #0 {{
  %thread = alloca i64
  call i32 @pthread_create(ptr %thread, ptr null, ptr %code, ptr %value)
  ret void
}}
; Large blocks ask for huge pages, which save most of their page faults.
define internal ptr @system_allocate(i64 %bytes, i64 %alignment) #0 {{
  %is_large = icmp uge i64 %bytes, {_HUGE_PAGE}
  %boundary = select i1 %is_large, i64 {_HUGE_PAGE}, i64 %alignment
  %memory = call ptr @aligned_or_null(i64 %bytes, i64 %boundary)
  %succeeded = icmp ne ptr %memory, null
  %wants_huge_pages = and i1 %is_large, %succeeded
  br i1 %wants_huge_pages, label %advise, label %done
advise:
  call i32 @madvise(ptr %memory, i64 %bytes, i32 {_MADV_HUGEPAGE})
  br label %done
done:
  ret ptr %memory
}}
define internal i64 @system_nanoseconds() #0 {{
  %timespec = alloca [2 x i64]
  call i32 @clock_gettime(i32 {_LINUX_CLOCK_MONOTONIC}, ptr %timespec)
  %time = load [2 x i64], ptr %timespec
  %seconds = extractvalue [2 x i64] %time, 0
  %fraction = extractvalue [2 x i64] %time, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}}
"""

_MACOS = f"""
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i64 @clock_gettime_nsec_np(i32)

; By default, a thread would have a stack of 512 KB.
define internal void @system_start_thread(ptr %code, ptr %value) #0 {{
  %thread = alloca i64
  %attributes = alloca [16 x i64]
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 {_STACK_BYTES})
  call i32 @pthread_create(ptr %thread, ptr %attributes, ptr %code, ptr %value)
  call i32 @pthread_attr_destroy(ptr %attributes)
  ret void
}}
define internal ptr @system_allocate(i64 %bytes, i64 %alignment) #0 {{
  %memory = call ptr @aligned_or_null(i64 %bytes, i64 %alignment)
  ret ptr %memory
}}
define internal i64 @system_nanoseconds() #0 {{
  %nanoseconds = call i64 @clock_gettime_nsec_np(i32 {_MACOS_CLOCK_UPTIME_RAW})
  ret i64 %nanoseconds
}}
"""

_WINDOWS = f"""
@lock = internal global ptr null, align 128
@condition = internal global ptr null, align 128

declare void @InitializeSRWLock(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare void @InitializeConditionVariable(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeAllConditionVariable(ptr)
declare i32 @SwitchToThread()
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @CloseHandle(ptr)
declare ptr @_aligned_malloc(i64, i64)
declare void @_aligned_free(ptr)
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)

define internal void @system_reset_lock() #0 {{
  call void @InitializeSRWLock(ptr @lock)
  call void @InitializeConditionVariable(ptr @condition)
  ret void
}}
define internal void @system_lock() #0 {{
  call void @AcquireSRWLockExclusive(ptr @lock)
  ret void
}}
define internal void @system_unlock() #0 {{
  call void @ReleaseSRWLockExclusive(ptr @lock)
  ret void
}}
define internal void @system_sleep() #0 {{
  call i32 @SleepConditionVariableSRW(ptr @condition, ptr @lock, i32 {_INFINITE}, i32 0)
  ret void
}}
define internal void @system_wake_all() #0 {{
  call void @WakeAllConditionVariable(ptr @condition)
  ret void
}}
define internal void @system_yield() #0 {{
  call i32 @SwitchToThread()
  ret void
}}
; Closing a thread's handle leaves the thread running.
define internal void @system_start_thread(ptr %code, ptr %value) #0 {{
  %handle = call ptr @CreateThread(
    ptr null, i64 {_STACK_BYTES}, ptr %code, ptr %value, i32 {_STACK_SIZE_PARAM_IS_A_RESERVATION}, ptr null)
  %started = icmp ne ptr %handle, null
  br i1 %started, label %close, label %done
close:
  call i32 @CloseHandle(ptr %handle)
  br label %done
done:
  ret void
}}
; Large pages need a privilege that users do not have, so none are asked for.
define internal ptr @system_allocate(i64 %bytes, i64 %alignment) #0 {{
  %memory = call ptr @_aligned_malloc(i64 %bytes, i64 %alignment)
  ret ptr %memory
}}
define internal void @system_free(ptr %memory) #0 {{
  call void @_aligned_free(ptr %memory)
  ret void
}}
; Whole seconds are scaled apart from the rest, because ticks times 10**9 would overflow within an hour.
define internal i64 @system_nanoseconds() #0 {{
  %result = alloca i64
  call i32 @QueryPerformanceCounter(ptr %result)
  %ticks = load i64, ptr %result
  call i32 @QueryPerformanceFrequency(ptr %result)
  %frequency = load i64, ptr %result
  %seconds = udiv i64 %ticks, %frequency
  %rest = urem i64 %ticks, %frequency
  %whole = mul i64 %seconds, 1000000000
  %scaled_rest = mul i64 %rest, 1000000000
  %fraction = udiv i64 %scaled_rest, %frequency
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}}
"""

LINUX = Abi("linux", "unknown-linux-gnu", ("x86_64", "aarch64"), "nounwind", _PTHREADS + _LINUX)
# Apple's convention asks for a frame record in each function that calls another. The triple keeps LLVM away from x18.
MACOS = Abi(
    "darwin", "apple-macosx11.0", ("x86_64", "aarch64"), 'nounwind "frame-pointer"="non-leaf"', _PTHREADS + _MACOS
)
# Windows' convention asks for unwind tables, with which debuggers and crash reports walk the stack. The triple has
# LLVM save xmm6 to xmm15, pass vectors by reference, and touch each page of a large frame through `__chkstk`.
WINDOWS = Abi("win32", "pc-windows-msvc", ("x86_64",), "nounwind uwtable", _WINDOWS)
