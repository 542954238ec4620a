// Package deployments tests shared memory as servers are really run: on shared ports, across
// hand-overs, behind wrappers, in pods and behind address translation.
package deployments
