"""The LLVM function that calls several entry functions in turn, so that a run of kernels is one native call.

It is `i64 sequence_entry(i64* commands, i64* workspace)`. A command is the address of an entry function, the
count of its arguments, and those arguments. A zero address ends the list. If an entry needs a larger
workspace, the function stops and returns `required_bytes << OFFSET_BITS | offset`, where `offset` is the
index of that command's first word. Otherwise it returns zero.
"""

OFFSET_BITS = 24

SEQUENCE_MODULE = f"""define i64 @sequence_entry(ptr %commands, ptr %workspace) nounwind {{
start:
  br label %fetch
fetch:
  %offset = phi i64 [0, %start], [%next_offset, %call]
  %command = getelementptr i64, ptr %commands, i64 %offset
  %entry = load ptr, ptr %command
  %is_end = icmp eq ptr %entry, null
  br i1 %is_end, label %end, label %call
call:
  %count_address = getelementptr i64, ptr %command, i64 1
  %arguments = getelementptr i64, ptr %command, i64 2
  %count = load i64, ptr %count_address
  %length = add i64 %count, 2
  %next_offset = add i64 %offset, %length
  %required_bytes = call i64 %entry(ptr %arguments, ptr %workspace)
  %has_run = icmp eq i64 %required_bytes, 0
  br i1 %has_run, label %fetch, label %stop
stop:
  %shifted = shl i64 %required_bytes, {OFFSET_BITS}
  %status = or i64 %shifted, %offset
  ret i64 %status
end:
  ret i64 0
}}
"""
