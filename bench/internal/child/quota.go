package child

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// halfACore is 50 ms in every 100 ms, which is what Kubernetes makes of a limit of 500m.
const halfACore = "50000 100000"

// NewQuota makes a control group inside parent whose processes share half a core, and returns
// its folder. Remove that once they have ended.
func NewQuota(parent string) (string, error) {
	explain := func(err error) error {
		return fmt.Errorf("cannot make a control group with a CPU quota in %s, which must be a writable folder of "+
			"cgroup version 2 with cpu in its cgroup.subtree_control: %w", parent, err)
	}
	group, err := os.MkdirTemp(parent, "rdmanet-bench")
	if err != nil {
		return "", explain(err)
	}
	// Only the kernel makes this file, so a plain folder does not pass for a control group.
	limit, err := os.OpenFile(filepath.Join(group, "cpu.max"), os.O_WRONLY, 0)
	if err == nil {
		_, err = limit.WriteString(halfACore)
		err = errors.Join(err, limit.Close())
	}
	if err != nil {
		return "", errors.Join(explain(err), os.Remove(group))
	}
	return group, nil
}
