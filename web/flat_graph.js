/** Read a workflow as its prompt would be, but with its bypassed and muted nodes in it. */

import { app } from "../../scripts/app.js";

/** The slot types of nodes that pass on whatever they are given, such as switches. */
const WILDCARDS = ["*", "", "COMFY_MATCHTYPE_V3"];

/**
 * One use of a node. A node in a subgraph has one for each use of that subgraph.
 *
 * @typedef {object} Instance
 * @property {string} id The execution id, such as "129:90".
 * @property {LGraphNode} node
 * @property {Instance | null} host The subgraph's node, for a node inside one.
 */

/** A workflow's nodes, wired directly to one another through subgraphs, reroutes and Set/Get nodes. */
export class FlatGraph {
  /** @type {Map<string, Instance>} */
  #byId = new Map();
  /** @type {{from: Instance, to: Instance, type: string}[]} */
  #wires = [];

  constructor(rootGraph) {
    this.#add(rootGraph, null);
    /** @type {Instance[]} Those that the server would run. */
    this.instances = [...this.#byId.values()].filter(({ node }) => !node.isVirtualNode);
    for (const to of this.instances) {
      to.node.inputs.forEach((input, index) => {
        const { instance: from, slot } = this.#source(to, index);
        const type = from?.node.outputs[slot]?.type;
        if (type !== undefined)
          this.#wires.push({ from, to, type: WILDCARDS.includes(type) ? input.type : type });
      });
    }
  }

  /** Return the instances that pass `test`, grouped by their node. */
  byNode(test) {
    const groups = new Map();
    for (const instance of this.instances.filter(({ node }) => test(node))) {
      groups.set(instance.node, [...(groups.get(instance.node) ?? []), instance]);
    }
    return groups;
  }

  /** Return an input's value: from its widget, from a promoted one, or from the node that is wired to it. */
  value(instance, name) {
    const index = instance.node.inputs.findIndex((input) => input.name === name);
    const source = index < 0 ? {} : this.#source(instance, index);
    if (source.instance) {
      const { widgets } = source.instance.node;
      return widgets?.length === 1 ? this.value(source.instance, widgets[0].name) : undefined;
    }
    return (source.widget ?? instance.node.widgets?.find((widget) => widget.name === name))?.value;
  }

  /** Return the wires and values of all the nodes, in the form of a prompt. */
  toPrompt() {
    const entry = (instance) => {
      const inputs = instance.node.inputs.map(({ name, widget }, index) => {
        const { instance: from, slot } = this.#source(instance, index);
        return [name, from ? [from.id, slot] : widget && { value: this.value(instance, name) }];
      });
      return [instance.id, { class_type: instance.node.type, inputs: Object.fromEntries(inputs) }];
    };
    return Object.fromEntries(this.instances.map(entry));
  }

  /** Return what `starts` feed, through wires of these types. The search does not go past an `isEnd`. */
  downstream(starts, types, isEnd = () => false) {
    return this.#search(starts, types, [["from", "to"]], isEnd);
  }

  /** Return what feeds `starts`, through wires of these types. */
  upstream(starts, types) {
    return this.#search(starts, types, [["to", "from"]]);
  }

  /** Return what is joined to `starts` by wires of these types, in either direction. */
  connected(starts, types) {
    return this.#search(starts, types, [
      ["from", "to"],
      ["to", "from"],
    ]);
  }

  #search(starts, types, directions, isEnd = () => false) {
    const wires = this.#wires.filter(({ type }) => types.includes(type) || WILDCARDS.includes(type));
    const found = new Set(starts);
    for (const instance of found) {
      if (isEnd(instance)) continue;
      for (const [near, far] of directions) {
        for (const wire of wires) if (wire[near] === instance) found.add(wire[far]);
      }
    }
    return [...found].filter((instance) => !starts.includes(instance));
  }

  #add(graph, host) {
    for (const node of graph.nodes) {
      const instance = { id: executionId(host, node.id), node, host };
      this.#byId.set(instance.id, instance);
      if (node.isSubgraphNode()) this.#add(node.subgraph, instance);
    }
  }

  /** Follow an input back to `{instance, slot}`, to a promoted or primitive `{widget}`, or to nothing. */
  #source({ node, host }, index, seen = new Set()) {
    return this.#origin(host, inputLink(node, index), seen);
  }

  #origin(host, link, seen) {
    if (!link) return {};
    const key = executionId(host, link.id);
    if (seen.has(key)) return {};
    seen.add(key);

    if (link.originIsIoNode) {
      const input = host.node.inputs[link.origin_slot];
      if (inputLink(host.node, link.origin_slot)) return this.#source(host, link.origin_slot, seen);
      return { widget: input && host.node.getWidgetFromSlot(input) };
    }
    return this.#output(this.#byId.get(executionId(host, link.origin_id)), link.origin_slot, seen);
  }

  #output(instance, slot, seen) {
    if (!instance?.node.isVirtualNode) return { instance, slot };
    const { node, host } = instance;
    if (node.isSubgraphNode())
      return this.#origin(instance, node.subgraph.outputs[slot]?.getLinks()[0], seen);
    if (node.type === "PrimitiveNode") return { widget: node.widgets?.[0] };

    const elsewhere = node.resolveVirtualOutput?.(slot); // A Get node whose Set node is in an outer graph.
    if (!elsewhere) return this.#origin(host, node.getInputLink(slot), seen);
    let outer = host;
    while (outer && outer.node.subgraph !== elsewhere.node.graph) outer = outer.host;
    return this.#output(this.#byId.get(executionId(outer, elsewhere.node.id)), elsewhere.slot, seen);
  }
}

/** Return the link into an input. A virtual node's own `getInputLink` gives another: what it stands for. */
export function inputLink(node, slot) {
  return LiteGraph.LGraphNode.prototype.getInputLink.call(node, slot);
}

/** Return the open workflow's graph, and all of its subgraphs. */
export function allGraphs() {
  return [app.rootGraph, ...app.rootGraph.subgraphs.values()];
}

function executionId(host, id) {
  return host ? `${host.id}:${id}` : String(id);
}

/** Return the index of a node's first output of this type, or -1. */
export function outputOf(node, type) {
  return node.outputs.findIndex((output) => output.type === type);
}

/** Tell whether a node makes a value of this type without being given one, as loaders do. */
export function isSourceOf(node, type) {
  const takesOne = (input) => input.type === type || (WILDCARDS.includes(input.type) && !input.widget);
  return outputOf(node, type) >= 0 && !node.inputs.some(takesOne);
}
