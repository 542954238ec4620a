package wire

import "errors"

// Intro is what an RDMA connection request says of its purpose, so that a door can
// judge it before any memory is pinned:
//
//	kind (1 byte), flags (1), process (4), body
//
// The body of a Hint is the call (4), that of a Call the two ends (36), and that of
// a Joined the offer's token (16). A hint is always rejected, with the code NotSeen
// once it has been noted. With call zero it only asks whether the door answers.
type Intro struct {
	Kind    Kind
	Flags   Flags
	Process ProcessID
	Call    CallID
	Ends    Ends
	Token   Token
}

// IntroSize is the length of an intro.
const IntroSize = 6 + 2*endSize

// Bytes returns the intro's IntroSize bytes.
func (i Intro) Bytes() []byte {
	b := order.AppendUint32(append(make([]byte, 0, IntroSize), byte(i.Kind), byte(i.Flags)), uint32(i.Process))
	switch i.Kind {
	case Hint:
		b = order.AppendUint32(b, uint32(i.Call))
	case Call:
		b = i.Ends.append(b)
	default:
		b = append(b, i.Token[:]...)
	}
	return b[:IntroSize]
}

// ParseIntro checks an intro's form. It ignores padding.
func ParseIntro(b []byte) (Intro, error) {
	if len(b) < IntroSize {
		return Intro{}, errors.New("the connection request is too short")
	}
	i := Intro{Kind: Kind(b[0]), Flags: Flags(b[1]), Process: ProcessID(order.Uint32(b[2:]))}
	switch body := b[6:]; i.Kind {
	case Hint:
		i.Call = CallID(order.Uint32(body))
	case Call:
		i.Ends = parseEnds(body)
	case Joined:
		i.Token = Token(body)
	default:
		return Intro{}, errors.New("the connection request has an unknown purpose")
	}
	return i, nil
}
