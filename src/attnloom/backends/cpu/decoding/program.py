"""The phases of a decoding launch, in order."""

from __future__ import annotations

from attnloom.backends.cpu.decoding.few_rows import write_few_rows_phase
from attnloom.backends.cpu.decoding.job import DecodingJob, DecodingSignature
from attnloom.backends.cpu.decoding.many_rows import write_many_rows_phase
from attnloom.backends.cpu.decoding.requests import key_length
from attnloom.backends.cpu.decoding.results import write_merge_phase, write_plan_phase
from attnloom.backends.cpu.forward import FIRST_CAPTURE
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.schedule import write_index_phase


def write_decoding(signature: DecodingSignature) -> Program[DecodingJob]:
    with writing(signature.core.module()) as module:
        outputs = 4 if signature.is_paged else 3
        program: Program[DecodingJob] = Program(module, FIRST_CAPTURE + signature.core.capture_count + outputs)
        write_plan_phase(program, signature)
        write_index_phase(program, signature.core, FIRST_CAPTURE, lambda number: key_length(program, number))
        if signature.has_many_rows:
            write_many_rows_phase(program, signature)
        if signature.rows_at_once:
            write_few_rows_phase(program, signature)
        write_merge_phase(program, signature)
        program.finish()
    return program
