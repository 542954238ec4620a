package shm

import (
	"errors"
	"fmt"
	"os"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// VerifyPeer finds the connection's other end in its network namespace. Through a folder
// it is in another, where nothing can be looked up. No route matters on one host.
func (s *session) VerifyPeer(c link.Claim) (err error) {
	if s.inFolder {
		return nil
	}
	raw, _ := c.Socket.SyscallConn() // fails for a nil socket only
	if outside := sock.NamespaceOf(raw).Within(raw, func() { err = s.checkOwner(c) }); outside != nil {
		return outside
	}
	return err
}

func (s *session) checkOwner(c link.Claim) error {
	ends, caller := sock.Ends(c.Socket), sock.UID(s.peer.Uid)
	owner, err := sock.Owner(ends.Reversed())
	if errors.Is(err, sock.ErrNoSocket) {
		if _, own := sock.Owner(ends); errors.Is(own, sock.ErrNoSocket) && !sock.HealthOf(c.Socket).Closed {
			return reason.New(reason.OwnerUnknown, "the kernel lists no TCP sockets, as it lacks tcp_diag")
		}
		if c.ByAcceptor {
			// Behind NAT the far end has other addresses. Only this user is believed then,
			// who could read the process's memory anyway.
			owner, err = sock.UID(os.Geteuid()), nil
		}
	}
	switch {
	case errors.Is(err, sock.ErrNoOwner):
		return reason.Wrap(reason.Untrusted, "finding the owner of the peer's TCP socket", err)
	case err != nil:
		return reason.Wrap(reason.OwnerUnknown, "finding the owner of the peer's TCP socket", err)
	case owner != caller:
		return reason.New(reason.Untrusted, fmt.Sprintf("user %d is at the door, but user %d has the TCP connection", caller, owner))
	case owner == sock.UnmappedUser():
		return reason.New(reason.Untrusted, "the peer's user has no id in this user namespace")
	}
	return nil
}
