//go:build tidy

package suites

// These imports pin the modules whose tests are run, and what those need.
import (
	_ "github.com/hashicorp/yamux"
	_ "golang.org/x/crypto/ssh"
	_ "golang.org/x/crypto/ssh/terminal"
)
