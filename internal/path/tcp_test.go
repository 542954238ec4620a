package path

import "errors"

var (
	errConnReset  = errors.New("connection reset")
	errBrokenPipe = errors.New("broken pipe")
)

// socket is one end of a model TCP connection, as Linux keeps it.
type socket struct {
	out, in string // not yet transmitted, and not yet read
	size    int    // of either buffer

	shut    bool  // a FIN follows out
	gotFIN  bool  // in ends with one
	linger0 bool  // closing resets
	closed  bool  // no process has it
	dead    bool  // a reset has been sent or received
	err     error // of that reset; only the first call to meet it is told
}

func (s *socket) room() int { return s.size - len(s.out) }

func (s *socket) readable() bool { return s.in != "" || s.gotFIN || s.dead }

// takeError returns and clears the socket's error.
func (s *socket) takeError() (err error) {
	err, s.err = s.err, nil
	return err
}

// read gives no bytes and no error for what looks like the end of the stream.
func (s *socket) read(p []byte) (int, error) {
	if s.in == "" && !s.gotFIN {
		return 0, s.takeError()
	}
	n := copy(p, s.in)
	s.in = s.in[n:]
	return n, nil
}

// reset destroys the unsent output of both ends. What has arrived can still be read.
func (s *socket) reset(peer *socket) {
	s.out, s.dead, peer.out, peer.dead, peer.err = "", true, "", true, errConnReset
	if peer.gotFIN {
		peer.err = errBrokenPipe
	}
}
