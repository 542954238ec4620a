//go:build !linux

package pinned

import "github.com/go-rdma/rdma/internal/settings"

// Allowed returns zero: nothing is ever pinned here.
func Allowed() settings.Size { return 0 }
