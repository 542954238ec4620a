package message

import "encoding/binary"

// Loss is a rank that is lost, or is suspected of it.
type Loss struct {
	Rank uint32
	// Blamed is Rank, or if that has left after hearing of a loss, the rank that failed.
	Blamed uint32
	Cause  Cause
}

// Cause is how a rank has failed to answer.
type Cause uint8

// The causes.
const (
	Gone       Cause = iota // nobody listens at its port
	Silent                  // its host takes connections, but it does not answer
	HostSilent              // nor does its host
)

// Notice is what ranks tell each other about losses.
type Notice struct {
	// Passed is the last barrier that the sender knows some rank to have passed.
	Passed uint64
	// Losses have been declared.
	Losses []Loss
	// Suspects are for the coordinator to judge. The sender wants to know about the first.
	Suspects []Loss
}

// A notice is Passed (8 bytes), the number of Losses (4), the Losses and the
// Suspects. Each of those is Rank (4), Blamed (4) and Cause (1).
const (
	noticeHead = 12
	lossSize   = 9
)

// MaxNotice returns the length of the longest notice in a group of so many ranks.
func MaxNotice(ranks int) int64 { return noticeHead + 2*lossSize*int64(ranks) }

// Append encodes the notice.
func (n *Notice) Append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint32(AppendWords(b, n.Passed), uint32(len(n.Losses)))
	b, _ = binary.Append(b, binary.LittleEndian, n.Losses)
	b, _ = binary.Append(b, binary.LittleEndian, n.Suspects)
	return b
}

// ParseNotice refuses a notice that names a rank outside a group of so many.
func ParseNotice(b []byte, ranks int) (n Notice, ok bool) {
	if len(b) < noticeHead || (len(b)-noticeHead)%lossSize != 0 {
		return n, false
	}
	all, declared := make([]Loss, (len(b)-noticeHead)/lossSize), binary.LittleEndian.Uint32(b[8:])
	if _, err := binary.Decode(b[noticeHead:], binary.LittleEndian, all); err != nil || int64(declared) > int64(len(all)) {
		return n, false
	}
	for _, l := range all {
		if int64(max(l.Rank, l.Blamed)) >= int64(ranks) || l.Cause > HostSilent {
			return n, false
		}
	}
	return Notice{Passed: binary.LittleEndian.Uint64(b), Losses: all[:declared:declared], Suspects: all[declared:]}, true
}
