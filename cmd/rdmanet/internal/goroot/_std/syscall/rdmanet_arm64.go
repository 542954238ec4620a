package syscall

// There are no such calls here.
const rdmanetDup2, rdmanetPoll = 1 << 20, 1<<20 + 1
