package verbs

import (
	"math/bits"
	"strconv"

	"github.com/go-rdma/rdma/verbs/internal/abi"
)

// Completion reports how a work request ended. Unless its status is
// [StatusSuccess], only ID, QueuePair and Status mean anything.
type Completion struct{ native abi.WC }

// ID returns the ID of the request.
func (c *Completion) ID() RequestID { return RequestID(c.native.Wr_id) }

// Status says whether the request succeeded.
func (c *Completion) Status() Status { return Status(c.native.Status) }

// Err returns the status, or nil for [StatusSuccess].
func (c *Completion) Err() error {
	if s := c.Status(); s != StatusSuccess {
		return s
	}
	return nil
}

// QueuePair returns the number of the queue pair that did the work.
func (c *Completion) QueuePair() QueuePairNumber { return QueuePairNumber(c.native.Qp_num) }

// Kind says what was completed.
func (c *Completion) Kind() CompletionKind { return CompletionKind(c.native.Opcode) }

// Length returns the number of bytes that a receive took in.
func (c *Completion) Length() uint32 { return c.native.Byte_len }

// Immediate returns the immediate value that came with a receive, in host byte
// order, and whether there was one.
func (c *Completion) Immediate() (uint32, bool) {
	// The wire is big-endian, and both supported processors are little-endian.
	return bits.ReverseBytes32(c.native.Imm_data), c.native.Wc_flags&abi.IBV_WC_WITH_IMM != 0
}

// CompletionKind is the kind of work that a successful completion reports.
type CompletionKind uint32

// The kinds of completion.
const (
	CompletedSend        CompletionKind = abi.IBV_WC_SEND
	CompletedWrite       CompletionKind = abi.IBV_WC_RDMA_WRITE
	CompletedRead        CompletionKind = abi.IBV_WC_RDMA_READ
	CompletedFetchAdd    CompletionKind = abi.IBV_WC_FETCH_ADD
	CompletedCompareSwap CompletionKind = abi.IBV_WC_COMP_SWAP
	CompletedReceive     CompletionKind = abi.IBV_WC_RECV
	// CompletedRemoteWrite is a receive that the peer's [OpWriteImmediate] used up.
	CompletedRemoteWrite CompletionKind = abi.IBV_WC_RECV_RDMA_WITH_IMM
)

// Status is the outcome of a work request. Devices also report failures
// without a name here. Any failure stops the queue pair.
type Status uint32

// The outcomes.
const (
	StatusSuccess          Status = abi.IBV_WC_SUCCESS
	StatusLocalLength      Status = abi.IBV_WC_LOC_LEN_ERR
	StatusLocalOperation   Status = abi.IBV_WC_LOC_QP_OP_ERR
	StatusLocalProtection  Status = abi.IBV_WC_LOC_PROT_ERR
	StatusFlushed          Status = abi.IBV_WC_WR_FLUSH_ERR
	StatusLocalAccess      Status = abi.IBV_WC_LOC_ACCESS_ERR
	StatusInvalidRequest   Status = abi.IBV_WC_REM_INV_REQ_ERR
	StatusRemoteAccess     Status = abi.IBV_WC_REM_ACCESS_ERR
	StatusRemoteOperation  Status = abi.IBV_WC_REM_OP_ERR
	StatusRetryExceeded    Status = abi.IBV_WC_RETRY_EXC_ERR
	StatusReceiverNotReady Status = abi.IBV_WC_RNR_RETRY_EXC_ERR
)

var statusNames = map[Status]string{
	StatusSuccess:          "success",
	StatusLocalLength:      "message does not fit its local buffer",
	StatusLocalOperation:   "request not valid on this queue pair",
	StatusLocalProtection:  "local buffer outside its memory region",
	StatusFlushed:          "flushed from a stopped queue pair",
	StatusLocalAccess:      "peer's write not allowed",
	StatusInvalidRequest:   "peer found the request invalid",
	StatusRemoteAccess:     "peer denied access to its memory",
	StatusRemoteOperation:  "peer could not carry out the request",
	StatusRetryExceeded:    "no acknowledgement after all retries",
	StatusReceiverNotReady: "peer had no receive posted",
}

// Error lets a failure be tested for with [errors.Is].
func (s Status) Error() string { return s.String() }

func (s Status) String() string {
	if name, ok := statusNames[s]; ok {
		return name
	}
	return "status " + strconv.Itoa(int(s))
}
