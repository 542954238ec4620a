package verbs

import (
	"errors"
	"os"
	"sync/atomic"
)

// ErrCredentials says that the process can no longer use RDMA, and has to be started as the
// user that it is to run as.
//
// The kernel takes commands on an RDMA descriptor only from threads that share one record
// of credentials with the thread that opened it (ib_safe_file_access). A call such as
// setuid, setgroups or capset gives each thread a record of its own, even if the values
// stay the same. So opening the device again does not help goroutines, which change threads.
var ErrCredentials = errors.New("verbs: the process has changed its credentials, as by setuid, after which the kernel refuses its RDMA commands")

// identity is the part of a thread's credentials that is cheap to read.
type identity struct{ user, effectiveUser, group, effectiveGroup int }

func currentIdentity() identity {
	return identity{os.Getuid(), os.Geteuid(), os.Getgid(), os.Getegid()}
}

var (
	firstIdentity = currentIdentity()
	// commandRefused shows the changes that the identity does not. It is never cleared,
	// although a later command may succeed by running on the right thread.
	commandRefused atomic.Bool
)

// checkCredentials returns [ErrCredentials] or nil.
func checkCredentials() error {
	if commandRefused.Load() || currentIdentity() != firstIdentity {
		return ErrCredentials
	}
	return nil
}

// explainDenial returns [ErrCredentials] if that is why f has failed with EACCES, or nil.
// Some functions have other causes too, such as a privileged port.
func (f function) explainDenial() error {
	switch f.name {
	case "rdma_create_id", "rdma_get_cm_event", "rdma_set_option", "rdma_listen", "ibv_post_send":
		if !commandRefused.Swap(true) {
			go stopEventLoop() // whose lock the caller may hold
		}
	}
	return checkCredentials()
}
