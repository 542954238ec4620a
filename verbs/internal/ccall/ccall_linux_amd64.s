#include "textflag.h"
#include "go_asm.h"

GLOBL ·callRoutine(SB), NOPTR|RODATA, $8
DATA ·callRoutine(SB)/8, $callC<>(SB)
GLOBL ·loadRoutine(SB), NOPTR|RODATA, $8
DATA ·loadRoutine(SB)/8, $load<>(SB)
GLOBL ·storeRoutine(SB), NOPTR|RODATA, $8
DATA ·storeRoutine(SB)/8, $store<>(SB)

TEXT callC<>(SB), NOSPLIT|NOFRAME, $0
	PUSHQ BX // which also aligns the stack
	MOVQ  DI, BX
	MOVQ  (call_args+0)(BX), DI
	MOVQ  (call_args+8)(BX), SI
	MOVQ  (call_args+16)(BX), DX
	MOVQ  (call_args+24)(BX), CX
	MOVQ  (call_args+32)(BX), R8
	MOVQ  (call_args+40)(BX), R9
	MOVQ  call_function(BX), R10
	XORL  AX, AX // no arguments in vector registers
	CALL  R10
	MOVQ  AX, call_result(BX)
	POPQ  BX
	RET

// purego's routine is entered with the same stack pointer as these.
#define OVERWRITTEN 64

TEXT load<>(SB), NOSPLIT|NOFRAME, $0
	MOVQ SP, AX
	MOVQ OVERWRITTEN(AX), AX
	MOVQ AX, (DI)
	RET

TEXT store<>(SB), NOSPLIT|NOFRAME, $0
	MOVQ SP, AX
	MOVQ (DI), DI
	MOVQ DI, OVERWRITTEN(AX)
	RET
