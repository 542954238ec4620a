// Package buildstep tests `rdmanet go`, and the programs that it builds.
package buildstep
