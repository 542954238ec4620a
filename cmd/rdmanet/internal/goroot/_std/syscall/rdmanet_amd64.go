package syscall

const rdmanetDup2, rdmanetPoll = SYS_DUP2, SYS_POLL
