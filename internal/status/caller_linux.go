package status

import (
	"net"
	"os"

	"github.com/go-rdma/rdma/internal/sock"
)

// isOperator reports whether the caller is this process's user, or root.
func isOperator(c *net.UnixConn) bool {
	peer, err := sock.PeerOf(c)
	if err != nil {
		return false
	}
	user := sock.UID(peer.Uid)
	return user == 0 || user == sock.UID(os.Geteuid()) && user != sock.UnmappedUser()
}
