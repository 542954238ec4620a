//go:build !linux

package network

import "errors"

// SMC is Linux's own.
var SMC = Network{Name: "smc-r", Installed: func() error { return errors.New("it needs Linux") }}
