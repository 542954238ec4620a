//go:build !linux

package budget

import "github.com/go-rdma/rdma/internal/settings"

// DefaultPinned returns zero: nothing is ever pinned here.
func DefaultPinned() settings.Size { return 0 }

// DefaultRings returns zero: there are no rings here.
func DefaultRings() settings.Size { return 0 }
